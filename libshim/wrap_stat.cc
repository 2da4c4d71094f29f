// stat. libibverbs lists only the devices whose node it can stat, so this is where a device that is
// not granted ceases to exist.
#include <fcntl.h>
#include <sys/syscall.h>

#include <cstring>

#include "libshim/channel.h"
#include "libshim/next.h"

namespace rdmashim::shim {
namespace {

// `result` is the real call's, which shows that both pointers are good.
int Finish(int result, const char* path, const void* buffer) {
  const auto& status = *static_cast<const struct stat*>(buffer);
  if (result != 0 || !S_ISCHR(status.st_mode) || strstr(path, "infiniband/") == nullptr)
      [[likely]] {
    return result;
  }
  return static_cast<int>(ToLibc([&] {
    const Result found = Call{.op = protocol::Op::kLookupNode, .operand = status.st_rdev}.Send();
    return found == -ENOENT ? found : 0;
  }));
}

// A glibc that has stat keeps __xstat for old programs only, and hides it from dlsym.
int OldStat(Next<int(int, const char*, void*)>& real, int version, const char* path, void* buffer) {
  const auto function = real.get();
  const long result = function != nullptr ? function(version, path, buffer)
                                          : syscall(SYS_newfstatat, AT_FDCWD, path, buffer, 0);
  return Finish(static_cast<int>(result), path, buffer);
}

}  // namespace

// By assembler name, as the headers declare these in ways that differ from one glibc to the next.
RDMASHIM_EXPORT int Stat(const char* path, void* buffer) __asm__("stat");
RDMASHIM_EXPORT int Stat64(const char* path, void* buffer) __asm__("stat64");
RDMASHIM_EXPORT int Xstat(int version, const char* path, void* buffer) __asm__("__xstat");
RDMASHIM_EXPORT int Xstat64(int version, const char* path, void* buffer) __asm__("__xstat64");

int Stat(const char* path, void* buffer) {
  return Finish(next::stat.get()(path, buffer), path, buffer);
}
int Stat64(const char* path, void* buffer) {
  return Finish(next::stat64.get()(path, buffer), path, buffer);
}
int Xstat(int version, const char* path, void* buffer) {
  return OldStat(next::xstat, version, path, buffer);
}
int Xstat64(int version, const char* path, void* buffer) {
  return OldStat(next::xstat64, version, path, buffer);
}

}  // namespace rdmashim::shim
