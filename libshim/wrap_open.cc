// The open family. The real call is made first, so an ordinary open costs next to nothing. What
// Landlock refuses is then put to the broker, by whatever path it was named.
#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include <cstdarg>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/unique_fd.h"
#include "libshim/channel.h"
#include "libshim/device_fds.h"
#include "libshim/gpu_client.h"
#include "libshim/late_files.h"
#include "libshim/next.h"
#include "libshim/observer.h"
#include "libshim/refusals.h"
#include "libshim/settings.h"
#include "libshim/visibility.h"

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
  // Of a FIFO, the broker only says why it does not open.
  const bool may_be_late = S_ISREG(status.st_mode) || S_ISFIFO(status.st_mode);
  return may_be_late ? OpenLateFile(std::move(found), flags) : -EACCES;
}

// Why this thread's last open of a node failed, until libibverbs has been told.
[[gnu::tls_model("initial-exec")]] constinit thread_local int node_refusal = 0;

// Landlock and a nodev mount say EACCES, and a device cgroup says EPERM.
bool IsRefusal(const char* path) {
  return errno == EACCES || (errno == EPERM && path != nullptr && strstr(path, "/dev/") != nullptr);
}

int Reopen(int folder, const char* path, int flags) {
  if (!settings.mediates()) return -1;
  const int refusal = errno == EPERM ? EPERM : EACCES;
  const long fd = ToLibc([&] { return OpenThroughBroker(folder, path, flags); });
  if (fd < 0 && errno == EACCES) errno = IsHidden(folder, path) ? ENOENT : refusal;
  if (fd < 0 && errno == EACCES) ExplainOpen(folder, path, flags);
  if (strncmp(path, "/dev/", 5) == 0) node_refusal = fd < 0 ? errno : 0;
  return static_cast<int>(fd);
}

// A guarded node opens directly only where the policy accepts running without Landlock.
bool IsBareNode(int fd, const char* path, int flags) {
  return !settings.stands_by && (flags & O_PATH) == 0 &&
         (strncmp(path, "/dev/infiniband/", 16) == 0 || strncmp(path, "/dev/nvidia", 11) == 0) &&
         LookUpNode(fd, "", AT_EMPTY_PATH) != -ENODEV;
}

// A few files read otherwise inside a sandbox.
void EditContents(int fd, const char* path) {
  if (view->lists_gids || SetsGid()) EditGidFile(fd, path);
  if (path[0] == '/' && path[1] == 'p' && strcmp(path, "/proc/driver/nvidia/params") == 0) {
    EditDriverParameters(fd);
  }
}

// `fd` is the real call's result, which shows that `path` is a good pointer.
int Finish(int fd, int folder, const char* path, int flags) {
  if (settings.observes) [[unlikely]] {
    return ObserveOpen(fd, path, flags);
  }
  if (fd < 0) return IsRefusal(path) ? Reopen(folder, path, flags) : UnlessHidden(fd, folder, path);
  if (path[0] == '/' && path[1] == 'd' && IsBareNode(fd, path, flags)) [[unlikely]] {
    Syscall(SYS_close, fd);
    return Reopen(folder, path, flags);
  }
  if (IsHidden(folder, path)) [[unlikely]] {
    Syscall(SYS_close, fd);
    errno = ENOENT;
    return -1;
  }
  EditContents(fd, path);
  return fd;
}

mode_t ModeArgument(int flags, va_list args) {
  const bool present = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  return present ? va_arg(args, mode_t) : 0;
}

FILE* FinishStream(FILE* stream, const char* path, const char* mode) {
  if (settings.observes) {
    if (stream != nullptr) ObserveOpen(fileno(stream), path, 0);
    return stream;
  }
  if (stream != nullptr) EditContents(fileno(stream), path);
  if (stream != nullptr || !IsRefusal(path)) return stream;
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

// Each function has a 64-bit twin, and the first two a fortified one that takes no mode.
#define RDMASHIM_WRAP_OPEN_FAMILY(bits)                                                      \
  RDMASHIM_WRAP(int, open##bits, (const char* path, int flags, ...)) {                       \
    va_list args;                                                                            \
    va_start(args, flags);                                                                   \
    const mode_t mode = ModeArgument(flags, args);                                           \
    va_end(args);                                                                            \
    return Finish(real_open##bits(path, flags, mode), AT_FDCWD, path, flags);                \
  }                                                                                          \
  RDMASHIM_WRAP(int, openat##bits, (int folder, const char* path, int flags, ...)) {         \
    va_list args;                                                                            \
    va_start(args, flags);                                                                   \
    const mode_t mode = ModeArgument(flags, args);                                           \
    va_end(args);                                                                            \
    return Finish(real_openat##bits(folder, path, flags, mode), folder, path, flags);        \
  }                                                                                          \
  RDMASHIM_WRAP(int, __open##bits##_2, (const char* path, int flags)) {                      \
    return Finish(real___open##bits##_2(path, flags), AT_FDCWD, path, flags);                \
  }                                                                                          \
  RDMASHIM_WRAP(int, __openat##bits##_2, (int folder, const char* path, int flags)) {        \
    return Finish(real___openat##bits##_2(folder, path, flags), folder, path, flags);        \
  }                                                                                          \
  RDMASHIM_WRAP(int, creat##bits, (const char* path, mode_t mode)) {                         \
    return Finish(real_creat##bits(path, mode), AT_FDCWD, path, kCreatFlags);                \
  }                                                                                          \
  RDMASHIM_WRAP(FILE*, fopen##bits, (const char* path, const char* mode)) {                  \
    return FinishStream(real_fopen##bits(Shown(AT_FDCWD, path), mode), path, mode);          \
  }                                                                                          \
  RDMASHIM_WRAP(FILE*, freopen##bits, (const char* path, const char* mode, FILE* stream)) {  \
    stream = real_freopen##bits(Shown(AT_FDCWD, path), mode, stream);                        \
    return stream == nullptr || path == nullptr ? stream : FinishStream(stream, path, mode); \
  }

RDMASHIM_WRAP_OPEN_FAMILY()
RDMASHIM_WRAP_OPEN_FAMILY(64)

// When a node does not open, rdma-core waits five seconds for udev to make it in /dev/char, unless
// it cannot watch that folder.
RDMASHIM_WRAP(int, inotify_add_watch, (int fd, const char* path, uint32_t mask)) {
  if (node_refusal != 0 && mask == IN_CREATE && path != nullptr &&
      strcmp(path, "/dev/char/") == 0) {
    errno = std::exchange(node_refusal, 0);
    return -1;
  }
  return real_inotify_add_watch(fd, Shown(AT_FDCWD, path), mask);
}

}  // namespace rdmashim::shim
