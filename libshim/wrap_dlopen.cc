// Loading a library. With RTLD_DEEPBIND it would bind straight to libc, and so find no device.
#include <dlfcn.h>

#include <cstring>

#include "libshim/late_files.h"
#include "libshim/next.h"

namespace rdmashim::shim {

// libc searches by its caller's RUNPATH and namespace, and tells the caller by the return address.
// So the real call must be a jump, which the build sees to.
RDMASHIM_WRAP(void*, dlopen, (const char* path, int flags)) {
  if ((flags & RTLD_DEEPBIND) != 0) PointLibcAtWrappers();
  if (path != nullptr && strchr(path, '/') != nullptr) ExplainIfLate(path);
  return real_dlopen ? real_dlopen(path, flags) : nullptr;
}

}  // namespace rdmashim::shim
