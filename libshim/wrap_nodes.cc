// NVIDIA's libraries remove, remake, chmod and chown a node that is not as they expect, and relink
// /dev/char each time. As root they would do that to the whole host's nodes. mknod needs no
// guard here: no sandbox may make a node.
#include <fcntl.h>
#include <sys/stat.h>

#include <string_view>

#include "libshim/channel.h"
#include "libshim/next.h"
#include "libshim/result.h"

namespace rdmashim::shim {
namespace {

// The libraries give absolute paths.
bool MayBeNode(std::string_view path) {
  return path.starts_with("/dev/nvidia") || path.starts_with("/dev/char/") ||
         path.starts_with("/dev/infiniband/");
}

// For a node of ours the call comes to `result`, and is not made.
template <typename Real>
int UnlessNode(const char* path, Result result, Real real) {
  if (path == nullptr || !MayBeNode(path)) [[likely]] {
    return real();
  }
  const int saved = errno;
  struct stat status {};
  const bool node =
      Syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 && S_ISCHR(status.st_mode);
  const Result known =
      node ? Call{.op = protocol::Op::kLookupNode, .operand = status.st_rdev}.Ask() : -ENODEV;
  errno = saved;
  if (known != 0 && known != -ENOENT) return real();
  return static_cast<int>(ToLibc([&] { return known == 0 ? result : known; }));
}

// The libraries give up if they cannot mend a mode, although the node would serve as it is.
constexpr Result kIgnored = 0;

}  // namespace

RDMASHIM_WRAP(int, remove, (const char* path)) {
  return UnlessNode(path, -EPERM, [&] { return real_remove(path); });
}

RDMASHIM_WRAP(int, unlink, (const char* path)) {
  return UnlessNode(path, -EPERM, [&] { return real_unlink(path); });
}

RDMASHIM_WRAP(int, unlinkat, (int folder, const char* path, int flags)) {
  return UnlessNode(path, -EPERM, [&] { return real_unlinkat(folder, path, flags); });
}

RDMASHIM_WRAP(int, chmod, (const char* path, mode_t mode)) {
  return UnlessNode(path, kIgnored, [&] { return real_chmod(path, mode); });
}

RDMASHIM_WRAP(int, chown, (const char* path, uid_t user, gid_t group)) {
  return UnlessNode(path, kIgnored, [&] { return real_chown(path, user, group); });
}

RDMASHIM_WRAP(int, fchmodat, (int folder, const char* path, mode_t mode, int flags)) {
  return UnlessNode(path, kIgnored, [&] { return real_fchmodat(folder, path, mode, flags); });
}

RDMASHIM_WRAP(int, fchownat, (int folder, const char* path, uid_t user, gid_t group, int flags)) {
  return UnlessNode(path, kIgnored,
                    [&] { return real_fchownat(folder, path, user, group, flags); });
}

}  // namespace rdmashim::shim
