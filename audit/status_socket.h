// How `rdmashim status` reaches the brokers. Each listens on an abstract Unix socket, which leaves
// nothing behind, and sends one JSON object to each client. docs/audit.md has the fields.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/unique_fd.h"
#include "base/unix_socket.h"

namespace rdmashim::audit {

// A socket's name is this, and then the sandbox's id.
inline constexpr std::string_view kStatusSocketPrefix = "rdmashim/";

UniqueFd StatusSocket(std::string_view name, SocketEnd end);

// A sandbox whose socket cannot be made runs all the same, and is not listed.
UniqueFd ListenForStatus(const std::string& sandbox_id);

// The well-formed answers of this user's brokers and jobs, or for root of everyone's.
absl::StatusOr<Json> AskBrokers();

}  // namespace rdmashim::audit
