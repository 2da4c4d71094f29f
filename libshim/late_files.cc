#include "libshim/late_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "base/text.h"
#include "libshim/channel.h"
#include "libshim/report.h"
#include "libshim/result.h"
#include "libshim/visibility.h"

namespace rdmashim::shim {
namespace {

using ShortName = std::array<char, 64>;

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

bool IsInRoot(int folder, const char* path) {
  std::string_view parent = path;
  parent.remove_suffix(parent.size() - (parent.find_last_not_of('/') + 1));
  parent.remove_suffix(parent.size() - (parent.rfind('/') + 1));
  std::array<char, 256> name{};
  if (parent.size() + 1 >= name.size()) return false;
  *std::ranges::copy(parent, name.begin()).out = '.';
  struct stat found {};
  struct stat root {};
  return Syscall(SYS_newfstatat, folder, name.data(), &found, 0) == 0 &&
         Syscall(SYS_newfstatat, AT_FDCWD, "/", &root, 0) == 0 && found.st_dev == root.st_dev &&
         found.st_ino == root.st_ino;
}

[[gnu::noinline]] bool UseSpare(int folder, const char* path, mode_t mode, unsigned rename_flags) {
  // A trial folder shows what the umask leaves of the mode, and who would own it.
  ShortName name;
  const char* const spares = view->spare_folders.data();
  std::ignore = snprintf(name.data(), name.size(), "%s/t%ld", spares, Syscall(SYS_gettid));
  struct stat wanted {};
  if (!IsInRoot(folder, path) || Syscall(SYS_mkdirat, AT_FDCWD, name.data(), mode) != 0)
    return false;
  Syscall(SYS_newfstatat, AT_FDCWD, name.data(), &wanted, 0);
  Syscall(SYS_unlinkat, AT_FDCWD, name.data(), AT_REMOVEDIR);

  constexpr int kMostSpares = 32;
  for (int number = 0; number < kMostSpares; ++number) {
    std::ignore = snprintf(name.data(), name.size(), "%s/%d", spares, number);
    const Result result = Syscall(SYS_renameat2, AT_FDCWD, name.data(), folder, path, rename_flags);
    if (result == -ENOENT) continue;  // another process has taken it
    if (result != 0) return false;
    Syscall(SYS_fchownat, folder, path, wanted.st_uid, wanted.st_gid, AT_SYMLINK_NOFOLLOW);
    Syscall(SYS_fchmodat, folder, path, wanted.st_mode);
    Syscall(SYS_utimensat, folder, path, nullptr, AT_SYMLINK_NOFOLLOW);
    return true;
  }
  return false;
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
  static constinit std::atomic<bool> said = false;
  const KeepErrno keep;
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
  Text text;
  text.Add(
      "cannot run or load %.400s: %s appeared or was mounted after the sandbox began; have it "
      "there before the start, or as an automount, or one folder further down",
      path, top.data());
  Report(LogLevel::kWarn, text.view());
}

bool MakeFromSpareFolder(int folder, const char* path, mode_t mode) {
  if (view->spare_folders[0] == '\0') return false;
  const KeepErrno keep;
  // ENOENT also shows that the pointer is good.
  return Syscall(SYS_faccessat, folder, path, F_OK) == -ENOENT &&
         UseSpare(folder, path, mode, RENAME_NOREPLACE);
}

void ReplaceWithSpareFolder(const char* path) {
  if (view->spare_folders[0] == '\0') return;
  const KeepErrno keep;
  UseSpare(AT_FDCWD, path, S_IRWXU, 0);
}

}  // namespace rdmashim::shim
