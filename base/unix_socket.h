#pragma once

#include <cstdint>
#include <string_view>

#include "base/unique_fd.h"

namespace rdmashim {

enum class SocketEnd : uint8_t { kListening, kConnected };

// `name` is a path, which only its owner can then use, or an abstract name with its leading NUL.
// Empty if it fails, with errno set.
UniqueFd UnixSocket(int type, std::string_view name, SocketEnd end);

}  // namespace rdmashim
