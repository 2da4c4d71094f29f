// Naming the resource limit that is behind an errno.
#pragma once

#include <cerrno>

namespace rdmashim {

// What to add to a message about a call that makes a file, a mapping or a thread.
constexpr const char* LimitRemedy(int error) {
  switch (error) {
    case EAGAIN:
      return "; raise the limit on processes and threads (`ulimit -u`, or the cgroup's pids.max)";
    case EFBIG:
      return "; raise the limit on the size of a file (`ulimit -f`)";
    case EMFILE:
      return "; raise the limit on open files (`ulimit -n`)";
    case ENOMEM:
      return "; raise the limits on memory (`ulimit -v` and `ulimit -d`)";
    default:
      return "";
  }
}

}  // namespace rdmashim
