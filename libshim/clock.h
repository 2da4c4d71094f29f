// Neither of these makes a system call where the kernel has a vDSO.
#pragma once

#include <cstdint>
#include <ctime>

namespace rdmashim::shim {

inline int64_t Nanoseconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec now{};
  clock_gettime(clock, &now);
  return int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec;
}

inline int64_t CoarseNanoseconds() { return Nanoseconds(CLOCK_MONOTONIC_COARSE); }

}  // namespace rdmashim::shim
