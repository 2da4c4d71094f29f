#pragma once

#include <cstdint>

namespace rdmashim {

// What a system call returns: a value, or minus an errno.
using Result = int64_t;

}  // namespace rdmashim
