// The open family. The real call is made first, so an ordinary open costs next to nothing. What
// Landlock refuses is then put to the broker, by whatever path it was named.
#include <fcntl.h>

#include <cstdarg>
#include <cstring>
#include <string_view>

#include "libshim/channel.h"
#include "libshim/device_fds.h"
#include "libshim/next.h"
#include "sandbox/unique_fd.h"

namespace rdmashim::shim {
namespace {

using protocol::Op;

Result OpenThroughBroker(int folder, const char* path, int flags) {
  UniqueFd found(Syscall(SYS_openat, folder, path, O_PATH | O_CLOEXEC | (flags & O_NOFOLLOW)));
  struct stat status {};
  if (!found || Syscall(SYS_fstat, found.get(), &status) != 0) return -EACCES;

  if (S_ISCHR(status.st_mode)) {
    found = UniqueFd();  // open must return the lowest free number
    const Result known = Call{.op = Op::kLookupNode, .operand = status.st_rdev}.Send();
    if (known < 0 && known != -ENOENT) return known == -ENODEV ? -EACCES : known;
    return OpenNode(status.st_rdev, flags);
  }
  if (!S_ISREG(status.st_mode)) return -EACCES;

  // Perhaps a new file in /, which Landlock lets the program create and then not open.
  const Call call = {
      .op = Op::kOpenFile, .fd = found.get(), .operand = static_cast<uint32_t>(flags)};
  Result result = 0;
  while ((result = call.Attempt()) == -EINTR) {
  }
  const UniqueFd file(result);
  if (!file) return result == -ENOSYS ? -EACCES : result;
  result = Syscall(SYS_dup3, file.get(), found.get(), flags & O_CLOEXEC);
  return result < 0 ? result : found.release();
}

// `fd` is the real call's result, which shows that `path` is a good pointer.
int Finish(int fd, int folder, const char* path, int flags) {
  if (fd >= 0) [[likely]] {
    // A node opens only where the policy accepts running without Landlock.
    constexpr std::string_view kNodes = "/dev/infiniband/";
    if (strncmp(path, kNodes.data(), kNodes.size()) != 0 || (flags & O_PATH) != 0) return fd;
    struct stat status {};
    if (Syscall(SYS_fstat, fd, &status) != 0 || !S_ISCHR(status.st_mode)) return fd;
    Syscall(SYS_close, fd);
  } else if (errno != EACCES) {
    return fd;
  }
  return static_cast<int>(ToLibc([&] { return OpenThroughBroker(folder, path, flags); }));
}

mode_t ModeArgument(int flags, va_list args) {
  const bool present = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  return present ? va_arg(args, mode_t) : 0;
}

FILE* FinishStream(FILE* stream, const char* path, const char* mode) {
  if (stream != nullptr || errno != EACCES) return stream;
  const std::string_view letters(mode, strcspn(mode, ","));
  const auto has = [&](char letter) { return letters.find(letter) != std::string_view::npos; };
  const int access = has('+') ? O_RDWR : has('r') ? O_RDONLY : O_WRONLY;
  const int flags =
      access | (has('w') ? O_TRUNC : 0) | (has('a') ? O_APPEND : 0) | (has('e') ? O_CLOEXEC : 0);
  UniqueFd fd(Finish(-1, AT_FDCWD, path, flags));
  stream = fd ? fdopen(fd.get(), mode) : nullptr;
  if (stream != nullptr) fd.release();
  return stream;
}

constexpr int kCreatFlags = O_CREAT | O_WRONLY | O_TRUNC;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): libc's own names

// Each function has a 64-bit twin, and the first two a fortified one that takes no mode.
#define RDMASHIM_WRAP_OPEN_FAMILY(bits)                                                      \
  RDMASHIM_EXPORT int open##bits(const char* path, int flags, ...) {                         \
    va_list args;                                                                            \
    va_start(args, flags);                                                                   \
    const mode_t mode = ModeArgument(flags, args);                                           \
    va_end(args);                                                                            \
    return Finish(next::open##bits.get()(path, flags, mode), AT_FDCWD, path, flags);         \
  }                                                                                          \
  RDMASHIM_EXPORT int openat##bits(int folder, const char* path, int flags, ...) {           \
    va_list args;                                                                            \
    va_start(args, flags);                                                                   \
    const mode_t mode = ModeArgument(flags, args);                                           \
    va_end(args);                                                                            \
    return Finish(next::openat##bits.get()(folder, path, flags, mode), folder, path, flags); \
  }                                                                                          \
  RDMASHIM_EXPORT int __open##bits##_2(const char* path, int flags) {                        \
    return Finish(next::open##bits##_2.get()(path, flags), AT_FDCWD, path, flags);           \
  }                                                                                          \
  RDMASHIM_EXPORT int __openat##bits##_2(int folder, const char* path, int flags) {          \
    return Finish(next::openat##bits##_2.get()(folder, path, flags), folder, path, flags);   \
  }                                                                                          \
  RDMASHIM_EXPORT int creat##bits(const char* path, mode_t mode) {                           \
    return Finish(next::creat##bits.get()(path, mode), AT_FDCWD, path, kCreatFlags);         \
  }                                                                                          \
  RDMASHIM_EXPORT FILE* fopen##bits(const char* path, const char* mode) {                    \
    return FinishStream(next::fopen##bits.get()(path, mode), path, mode);                    \
  }

RDMASHIM_WRAP_OPEN_FAMILY()
RDMASHIM_WRAP_OPEN_FAMILY(64)

// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

}  // namespace rdmashim::shim
