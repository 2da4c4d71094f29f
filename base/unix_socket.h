#pragma once

#include <cstdint>
#include <string_view>

#include "base/unique_fd.h"

namespace rdmashim {

enum class SocketEnd : uint8_t { kListening, kConnected };

// `name` is a path, which only its owner can then use, or an abstract name with its leading NUL.
// Empty if it fails, with errno set.
UniqueFd UnixSocket(int type, std::string_view name, SocketEnd end);

// Waits for a client that is root. Empty if it is another user, or the socket is shut down. A read
// from it gives up after half a minute.
UniqueFd AcceptRoot(const UniqueFd& server);

}  // namespace rdmashim
