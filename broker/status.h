// What `rdmashim status` reads. Each broker listens on an abstract Unix socket, which leaves
// nothing behind, and sends one JSON object to a peer of its own user or to root.
#pragma once

#include <string>
#include <string_view>

#include "base/unix_socket.h"
#include "base/unique_fd.h"

namespace rdmashim::broker {

// A socket's name is this, and then the sandbox's id.
inline constexpr std::string_view kStatusSocketPrefix = "rdmashim/";

struct Sandbox;

// A sandbox whose socket cannot be made runs all the same, and is not listed.
UniqueFd ListenForStatus(const std::string& sandbox_id);
void ServeStatus(Sandbox& sandbox, UniqueFd server, pid_t first_process);

UniqueFd StatusSocket(std::string_view name, SocketEnd end);

}  // namespace rdmashim::broker
