// The calls that ask about a path and change nothing: status, access, links and attributes.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "libshim/channel.h"
#include "libshim/next.h"
#include "libshim/result.h"
#include "libshim/visibility.h"

namespace rdmashim::shim {
namespace {

// Before glibc 2.33 there is only __xstat, and from then on that is only for old programs.
int KernelStat(int folder, const char* path, void* buffer, int flags) {
  return static_cast<int>(syscall(SYS_newfstatat, folder, path, buffer, flags));
}

// Given some room, EINVAL says that the path is no link.
ssize_t UnlessHiddenLink(ssize_t result, int folder, const char* path, size_t room) {
  return UnlessHidden(result, folder, path, static_cast<int>(room) > 0 ? EINVAL : 0);
}

// A device cgroup says EPERM once the node's mode has allowed the access. UCX would then pass over
// a device that the broker would open for it.
int AsTheBrokerOpens(int result, int folder, const char* path) {
  if (result == 0 || errno != EPERM) [[likely]] {
    return UnlessHidden(result, folder, path);
  }
  const Result known = LookUpNode(folder, path);
  errno = known == -ENOENT ? ENOENT : EPERM;
  return known == 0 ? 0 : -1;
}

}  // namespace

#define RDMASHIM_WRAP_STAT(name, old_name, flags)                                            \
  RDMASHIM_WRAP(int, name, (const char* path, void* buffer)) {                               \
    return UnlessHidden(                                                                     \
        real_##name ? real_##name(path, buffer) : KernelStat(AT_FDCWD, path, buffer, flags), \
        AT_FDCWD, path);                                                                     \
  }                                                                                          \
  RDMASHIM_WRAP(int, old_name, (int version, const char* path, void* buffer)) {              \
    if (!real_##old_name) return wrap_##name(path, buffer);                                  \
    return UnlessHidden(real_##old_name(version, path, buffer), AT_FDCWD, path);             \
  }

#define RDMASHIM_WRAP_STAT_AT(name, old_name)                                                 \
  RDMASHIM_WRAP(int, name, (int folder, const char* path, void* buffer, int flags)) {         \
    return UnlessHidden(real_##name ? real_##name(folder, path, buffer, flags)                \
                                    : KernelStat(folder, path, buffer, flags),                \
                        folder, path);                                                        \
  }                                                                                           \
  RDMASHIM_WRAP(int, old_name,                                                                \
                (int version, int folder, const char* path, void* buffer, int flags)) {       \
    if (!real_##old_name) return wrap_##name(folder, path, buffer, flags);                    \
    return UnlessHidden(real_##old_name(version, folder, path, buffer, flags), folder, path); \
  }

RDMASHIM_WRAP_STAT(stat, __xstat, 0)
RDMASHIM_WRAP_STAT(stat64, __xstat64, 0)
RDMASHIM_WRAP_STAT(lstat, __lxstat, AT_SYMLINK_NOFOLLOW)
RDMASHIM_WRAP_STAT(lstat64, __lxstat64, AT_SYMLINK_NOFOLLOW)
RDMASHIM_WRAP_STAT_AT(fstatat, __fxstatat)
RDMASHIM_WRAP_STAT_AT(fstatat64, __fxstatat64)

// `arguments` passes `parameters` on, among them `path`.
#define RDMASHIM_WRAP_QUERY(Type, name, folder, parameters, arguments) \
  RDMASHIM_WRAP(Type, name, parameters) {                              \
    return UnlessHidden(real_##name arguments, folder, path);          \
  }

// clang-format off
RDMASHIM_WRAP_QUERY(int, statx, at, (int at, const char* path, int flags, unsigned mask, void* to),
                    (at, path, flags, mask, to))
RDMASHIM_WRAP_QUERY(int, statfs, AT_FDCWD, (const char* path, void* to), (path, to))
RDMASHIM_WRAP_QUERY(int, statfs64, AT_FDCWD, (const char* path, void* to), (path, to))
RDMASHIM_WRAP_QUERY(int, statvfs, AT_FDCWD, (const char* path, void* to), (path, to))
RDMASHIM_WRAP_QUERY(int, statvfs64, AT_FDCWD, (const char* path, void* to), (path, to))
RDMASHIM_WRAP_QUERY(ssize_t, getxattr, AT_FDCWD,
                    (const char* path, const char* key, void* to, size_t size), (path, key, to, size))
RDMASHIM_WRAP_QUERY(ssize_t, lgetxattr, AT_FDCWD,
                    (const char* path, const char* key, void* to, size_t size), (path, key, to, size))
RDMASHIM_WRAP_QUERY(ssize_t, listxattr, AT_FDCWD, (const char* path, char* to, size_t size),
                    (path, to, size))
RDMASHIM_WRAP_QUERY(ssize_t, llistxattr, AT_FDCWD, (const char* path, char* to, size_t size),
                    (path, to, size))
// clang-format on

#define RDMASHIM_WRAP_ACCESS(name)                                    \
  RDMASHIM_WRAP(int, name, (const char* path, int mode)) {            \
    return AsTheBrokerOpens(real_##name(path, mode), AT_FDCWD, path); \
  }

RDMASHIM_WRAP_ACCESS(access)
RDMASHIM_WRAP_ACCESS(eaccess)
RDMASHIM_WRAP_ACCESS(euidaccess)

RDMASHIM_WRAP(int, faccessat, (int at, const char* path, int mode, int flags)) {
  return AsTheBrokerOpens(real_faccessat(at, path, mode, flags), at, path);
}

RDMASHIM_WRAP(ssize_t, readlink, (const char* path, char* to, size_t size)) {
  return UnlessHiddenLink(real_readlink(path, to, size), AT_FDCWD, path, size);
}

RDMASHIM_WRAP(ssize_t, readlinkat, (int at, const char* path, char* to, size_t size)) {
  return UnlessHiddenLink(real_readlinkat(at, path, to, size), at, path, size);
}

RDMASHIM_WRAP(ssize_t, __readlink_chk, (const char* path, char* to, size_t size, size_t room)) {
  return UnlessHiddenLink(real___readlink_chk(path, to, size, room), AT_FDCWD, path, size);
}

RDMASHIM_WRAP(ssize_t, __readlinkat_chk,
              (int at, const char* path, char* to, size_t size, size_t room)) {
  return UnlessHiddenLink(real___readlinkat_chk(at, path, to, size, room), at, path, size);
}

RDMASHIM_WRAP(char*, realpath, (const char* path, char* to)) {
  return real_realpath(Shown(AT_FDCWD, path), to);
}

RDMASHIM_WRAP(char*, __realpath_chk, (const char* path, char* to, size_t room)) {
  return real___realpath_chk(Shown(AT_FDCWD, path), to, room);
}

RDMASHIM_WRAP(char*, canonicalize_file_name, (const char* path)) {
  return real_canonicalize_file_name(Shown(AT_FDCWD, path));
}

}  // namespace rdmashim::shim
