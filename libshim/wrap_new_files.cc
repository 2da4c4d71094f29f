// Making folders and temporary files, which may be where Landlock has no rule; see late_files.h.
#include <fcntl.h>
#include <sys/stat.h>

#include "libshim/late_files.h"
#include "libshim/next.h"
#include "libshim/result.h"

namespace rdmashim::shim {
namespace {

// libc opens these itself. If Landlock refused that, the file is there, and `name` has its name.
int FinishTemporary(int fd, const char* name, int flags) {
  if (fd >= 0 || errno != EACCES) [[likely]] {
    return fd;
  }
  return static_cast<int>(ToLibc([&]() -> Result {
    UniqueFd found(Syscall(SYS_openat, AT_FDCWD, name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
    return found ? OpenLateFile(std::move(found), (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL)
                 : -EACCES;
  }));
}

}  // namespace

RDMASHIM_WRAP(int, mkdir, (const char* path, mode_t mode)) {
  return MakeFromSpareFolder(AT_FDCWD, path, mode) ? 0 : real_mkdir(path, mode);
}

RDMASHIM_WRAP(int, mkdirat, (int folder, const char* path, mode_t mode)) {
  return MakeFromSpareFolder(folder, path, mode) ? 0 : real_mkdirat(folder, path, mode);
}

RDMASHIM_WRAP(char*, mkdtemp, (char* name)) {
  char* const made = real_mkdtemp(name);
  if (made != nullptr) ReplaceWithSpareFolder(made);
  return made;
}

#define RDMASHIM_WRAP_TEMPORARY(bits)                                               \
  RDMASHIM_WRAP(int, mkstemp##bits, (char* name)) {                                 \
    return FinishTemporary(real_mkstemp##bits(name), name, 0);                      \
  }                                                                                 \
  RDMASHIM_WRAP(int, mkostemp##bits, (char* name, int flags)) {                     \
    return FinishTemporary(real_mkostemp##bits(name, flags), name, flags);          \
  }                                                                                 \
  RDMASHIM_WRAP(int, mkstemps##bits, (char* name, int suffix)) {                    \
    return FinishTemporary(real_mkstemps##bits(name, suffix), name, 0);             \
  }                                                                                 \
  RDMASHIM_WRAP(int, mkostemps##bits, (char* name, int suffix, int flags)) {        \
    return FinishTemporary(real_mkostemps##bits(name, suffix, flags), name, flags); \
  }

RDMASHIM_WRAP_TEMPORARY()
RDMASHIM_WRAP_TEMPORARY(64)

}  // namespace rdmashim::shim
