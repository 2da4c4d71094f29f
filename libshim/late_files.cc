#include "libshim/late_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "libshim/channel.h"
#include "libshim/report.h"
#include "libshim/result.h"
#include "libshim/visibility.h"
#include "verbs/text.h"

namespace rdmashim::shim {
namespace {

using ShortName = std::array<char, 48>;

ShortName LinkTo(const UniqueFd& file) {
  ShortName link;
  std::ignore = snprintf(link.data(), link.size(), "/proc/thread-self/fd/%d", file.get());
  return link;
}

Result AskToOpen(const UniqueFd& found, int flags) {
  return Call{
      .op = protocol::Op::kOpenFile, .fd = found.get(), .operand = static_cast<uint32_t>(flags)}
      .Ask();
}

// The call that makes a file may open it whatever mode it gives it, and git and cp rely on that.
Result AskToOpenAsCreator(const UniqueFd& found, int flags) {
  struct stat status {};
  constexpr mode_t kOwner = S_IRUSR | S_IWUSR;
  if (Syscall(SYS_fstat, found.get(), &status) != 0 || status.st_size != 0 ||
      (status.st_mode & kOwner) == kOwner ||
      Syscall(SYS_fchmodat, AT_FDCWD, LinkTo(found).data(), status.st_mode | kOwner) != 0) {
    return AskToOpen(found, flags);
  }
  const Result result = AskToOpen(found, flags);
  Syscall(SYS_fchmodat, AT_FDCWD, LinkTo(found).data(), status.st_mode);
  return result;
}

[[gnu::noinline]] void Explain(const char* path) {
  static constinit std::atomic<bool> said = false;
  if (said ||
      UniqueFd(Syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)) ||
      errno != EACCES) {
    return;
  }
  const UniqueFd found(Syscall(SYS_openat, AT_FDCWD, path, O_PATH | O_CLOEXEC));
  if (!found || !UniqueFd(AskToOpen(found, O_RDONLY | O_CLOEXEC)) || said.exchange(true)) return;
  std::array<char, 256> top{};
  Syscall(SYS_readlinkat, AT_FDCWD, LinkTo(found).data(), top.data(), top.size() - 1);
  *strchrnul(&top[1], '/') = '\0';
  verbs::Text text;
  text.Add(
      "cannot run or load %.400s: %s appeared or was mounted after the sandbox began; have it "
      "there before the start, or as an automount, or one folder further down",
      path, top.data());
  Report(LogLevel::kWarn, text.view());
}

[[gnu::noinline]] void UseSpare(int folder, const char* path) {
  const UniqueFd made(
      Syscall(SYS_openat, folder, path, O_PATH | O_NOFOLLOW | O_DIRECTORY | O_CLOEXEC));
  struct stat parent {};
  struct stat root {};
  struct stat wanted {};
  if (Syscall(SYS_newfstatat, made.get(), "..", &parent, 0) != 0 ||
      Syscall(SYS_newfstatat, AT_FDCWD, "/", &root, 0) != 0 || parent.st_dev != root.st_dev ||
      parent.st_ino != root.st_ino || Syscall(SYS_fstat, made.get(), &wanted) != 0) {
    return;
  }
  constexpr int kMostSpares = 32;
  for (int number = 0; number < kMostSpares; ++number) {
    ShortName spare;
    std::ignore = snprintf(spare.data(), spare.size(), "%s/%d", view->spare_folders.data(), number);
    // Another process may have taken it. The rename fails if the folder is no longer empty.
    const Result result = Syscall(SYS_renameat2, AT_FDCWD, spare.data(), folder, path, 0);
    if (result == -ENOENT) continue;
    if (result != 0) return;
    Syscall(SYS_fchownat, folder, path, wanted.st_uid, wanted.st_gid, AT_SYMLINK_NOFOLLOW);
    Syscall(SYS_fchmodat, folder, path, wanted.st_mode);
    Syscall(SYS_utimensat, folder, path, nullptr, AT_SYMLINK_NOFOLLOW);
    return;
  }
}

}  // namespace

Result OpenLateFile(UniqueFd found, int flags) {
  // Landlock lets a file be made, and then refuses the open.
  const bool made_it = (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL);
  Result result = made_it ? AskToOpenAsCreator(found, flags) : AskToOpen(found, flags);
  const UniqueFd file(result);
  if (!file) return result == -ENOSYS ? -EACCES : result;
  result = Syscall(SYS_dup3, file.get(), found.get(), flags & O_CLOEXEC);
  return result < 0 ? result : found.release();
}

void ExplainIfLate(const char* path) {
  const int saved = errno;
  Explain(path);
  errno = saved;
}

void ReplaceWithSpareFolder(int folder, const char* path) {
  if (view->spare_folders[0] == '\0') return;
  const int saved = errno;
  UseSpare(folder, path);
  errno = saved;
}

}  // namespace rdmashim::shim
