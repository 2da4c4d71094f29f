// The calls that close fds. The broker's duplicate would keep a context and its pinned memory
// alive, so it goes first, and the program's own close is the last.
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "libshim/device_fds.h"
#include "libshim/next.h"

namespace rdmashim::shim {

RDMASHIM_WRAP(int, close, (int fd)) {
  Forget(fd);
  return real_close(fd);
}

RDMASHIM_WRAP(int, dup2, (int from, int to)) {
  if (from != to) Forget(to);
  return real_dup2(from, to);
}

RDMASHIM_WRAP(int, dup3, (int from, int to, int flags)) {
  if (from != to) Forget(to);
  return real_dup3(from, to, flags);
}

// With an older glibc, a program may still find these two here by dlsym.
RDMASHIM_WRAP(int, close_range, (unsigned first, unsigned last, int flags)) {
  if (flags == 0) ForgetRange(first, last);
  if (real_close_range) return real_close_range(first, last, flags);
  return static_cast<int>(syscall(SYS_close_range, first, last, flags));
}

RDMASHIM_WRAP(void, closefrom, (int first)) {
  const unsigned lowest = first < 0 ? 0 : static_cast<unsigned>(first);
  ForgetRange(lowest, UINT_MAX);
  if (real_closefrom) return real_closefrom(first);
  syscall(SYS_close_range, lowest, UINT_MAX, 0);
}

}  // namespace rdmashim::shim
