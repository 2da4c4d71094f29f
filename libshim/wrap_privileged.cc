// The calls that Landlock or a dropped capability makes fail. Each is made as it is, and only a
// failure is looked into; see refusals.h.
#include <fcntl.h>
#include <sys/ptrace.h>

#include <cerrno>
#include <cstring>

#include "libshim/next.h"
#include "libshim/refusals.h"
#include "libshim/result.h"

namespace rdmashim::shim {
namespace {

int Explained(long result, const char* call, Refused kind) {
  if (result < 0 && errno == EPERM) ExplainPrivileged(call, kind);
  return static_cast<int>(result);
}

int ExplainedMknod(long result, const char* path, mode_t mode, dev_t number) {
  if (result < 0 && (errno == EPERM || errno == EACCES)) ExplainMknod(path, mode, number);
  return static_cast<int>(result);
}

}  // namespace

// These take at most five integers or pointers, which pass through as they are. An older glibc
// lacks some, and a program may still find them here by dlsym.
#define RDMASHIM_WRAP_PRIVILEGED(name, kind)                                                  \
  RDMASHIM_WRAP(int, name, (long a, long b, long c, long d, long e)) {                        \
    return Explained(                                                                         \
        real_##name ? real_##name(a, b, c, d, e) : syscall(SYS_##name, a, b, c, d, e), #name, \
        Refused::kind);                                                                       \
  }

RDMASHIM_WRAP_PRIVILEGED(mount, kMount)
RDMASHIM_WRAP_PRIVILEGED(umount2, kMount)
RDMASHIM_WRAP_PRIVILEGED(pivot_root, kMount)
RDMASHIM_WRAP_PRIVILEGED(fsopen, kMount)
RDMASHIM_WRAP_PRIVILEGED(fspick, kMount)
RDMASHIM_WRAP_PRIVILEGED(open_tree, kMount)
RDMASHIM_WRAP_PRIVILEGED(move_mount, kMount)
RDMASHIM_WRAP_PRIVILEGED(mount_setattr, kMount)
RDMASHIM_WRAP_PRIVILEGED(unshare, kNamespace)
RDMASHIM_WRAP_PRIVILEGED(setns, kNamespace)
RDMASHIM_WRAP_PRIVILEGED(sethostname, kAdministration)
RDMASHIM_WRAP_PRIVILEGED(setdomainname, kAdministration)
RDMASHIM_WRAP_PRIVILEGED(swapon, kAdministration)
RDMASHIM_WRAP_PRIVILEGED(swapoff, kAdministration)
#if defined(__x86_64__)
RDMASHIM_WRAP_PRIVILEGED(iopl, kPorts)
RDMASHIM_WRAP_PRIVILEGED(ioperm, kPorts)
#endif

RDMASHIM_WRAP(int, umount, (const char* path)) {
  return Explained(real_umount(path), "umount", Refused::kMount);
}

// `file` is a path or an fd.
#define RDMASHIM_WRAP_SETXATTR(name)                                                       \
  RDMASHIM_WRAP(int, name,                                                                 \
                (long file, const char* key, const void* value, size_t size, int flags)) { \
    const int result = real_##name(file, key, value, size, flags);                         \
    if (result == 0 || errno != EPERM || strncmp(key, "trusted.", 8) != 0) return result;  \
    return Explained(result, #name, Refused::kAdministration);                             \
  }

RDMASHIM_WRAP_SETXATTR(setxattr)
RDMASHIM_WRAP_SETXATTR(lsetxattr)
RDMASHIM_WRAP_SETXATTR(fsetxattr)

// Before glibc 2.33 there are only __xmknod and __xmknodat.
RDMASHIM_WRAP(int, mknodat, (int folder, const char* path, mode_t mode, dev_t number)) {
  return ExplainedMknod(real_mknodat ? real_mknodat(folder, path, mode, number)
                                     : syscall(SYS_mknodat, folder, path, mode, number),
                        path, mode, number);
}

RDMASHIM_WRAP(int, mknod, (const char* path, mode_t mode, dev_t number)) {
  if (!real_mknod) return wrap_mknodat(AT_FDCWD, path, mode, number);
  return ExplainedMknod(real_mknod(path, mode, number), path, mode, number);
}

RDMASHIM_WRAP(int, __xmknod, (int version, const char* path, mode_t mode, dev_t* number)) {
  if (!real___xmknod) return wrap_mknod(path, mode, *number);
  return ExplainedMknod(real___xmknod(version, path, mode, number), path, mode, *number);
}

RDMASHIM_WRAP(int, __xmknodat,
              (int version, int at, const char* path, mode_t mode, dev_t* number)) {
  if (!real___xmknodat) return wrap_mknodat(at, path, mode, *number);
  return ExplainedMknod(real___xmknodat(version, at, path, mode, number), path, mode, *number);
}

RDMASHIM_WRAP(long, ptrace, (int request, pid_t process, void* address, void* data)) {
  const long result = real_ptrace(request, process, address, data);
  if ((request == PTRACE_ATTACH || request == PTRACE_SEIZE) && result < 0 && errno == EPERM)
    ExplainOtherProcess("ptrace", process);
  return result;
}

#define RDMASHIM_WRAP_OTHER_MEMORY(name)                                                  \
  RDMASHIM_WRAP(ssize_t, name, (pid_t process, long b, long c, long d, long e, long f)) { \
    const ssize_t result = real_##name(process, b, c, d, e, f);                           \
    if (result < 0 && errno == EPERM) ExplainOtherProcess(#name, process);                \
    return result;                                                                        \
  }

RDMASHIM_WRAP_OTHER_MEMORY(process_vm_readv)
RDMASHIM_WRAP_OTHER_MEMORY(process_vm_writev)

}  // namespace rdmashim::shim
