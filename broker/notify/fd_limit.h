#pragma once

#include <sys/resource.h>

namespace rdmashim::broker {

// Whether a new fd with this number may be kept for the program. Half of the table stays free, so
// that what is open already keeps working.
inline bool MayKeep(int fd) {
  rlimit files{};
  return getrlimit(RLIMIT_NOFILE, &files) == 0 && static_cast<rlim_t>(fd) < files.rlim_cur / 2;
}

inline constexpr const char* kOutOfFds =
    "the sandbox has used up the broker's fds; close some devices, or raise `ulimit -Hn`";

}  // namespace rdmashim::broker
