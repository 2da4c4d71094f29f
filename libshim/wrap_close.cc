// The calls that close fds. The broker's duplicate would keep a context and its pinned memory
// alive, so it goes first, and the program's own close is the last.
#include <climits>

#include "libshim/device_fds.h"
#include "libshim/next.h"

namespace rdmashim::shim {

RDMASHIM_EXPORT int close(int fd) {
  Forget(fd);
  return next::close.get()(fd);
}

RDMASHIM_EXPORT int dup2(int from, int to) noexcept {
  if (from != to) Forget(to);
  return next::dup2.get()(from, to);
}

RDMASHIM_EXPORT int dup3(int from, int to, int flags) noexcept {
  if (from != to) Forget(to);
  return next::dup3.get()(from, to, flags);
}

RDMASHIM_EXPORT int close_range(unsigned first, unsigned last, int flags) noexcept {
  if (flags == 0) ForgetRange(first, last);
  return next::close_range.get()(first, last, flags);
}

RDMASHIM_EXPORT void closefrom(int first) noexcept {
  ForgetRange(first < 0 ? 0 : static_cast<unsigned>(first), UINT_MAX);
  next::closefrom.get()(first);
}

}  // namespace rdmashim::shim
