#include "policy/site_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace rdmashim::policy {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(3);

// These refuse a lease whenever their server has granted none, whoever writes.
bool IsRemote(int fd) {
  constexpr auto kRemote =
      std::to_array<uint32_t>({NFS_SUPER_MAGIC, CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC});
  struct statfs system {};
  return fstatfs(fd, &system) == 0 &&
         std::ranges::count(kRemote, static_cast<uint32_t>(system.f_type)) != 0;
}

// Takes a read lease, which the kernel refuses while the file is open for writing.
bool HasWriter(int fd) {
  if (!IsRemote(fd)) {
    if (fcntl(fd, F_SETLEASE, F_RDLCK) == 0) return false;
    if (errno == EAGAIN) return true;
  }
  // Only root and the file's owner get leases. Others can see only that it has just been emptied.
  struct stat status {};
  return fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size == 0 &&
         absl::AbsDuration(absl::Now() - absl::TimeFromTimespec(status.st_mtim)) < kPatience / 2;
}

}  // namespace

absl::StatusOr<UniqueFd> ExcludeWriters(const std::string& path) {
  UniqueFd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!file) return file;
  // A writer's open signals the holder of a lease. SIGIO would kill it, and SIGURG is ignored.
  fcntl(file.get(), F_SETSIG, SIGURG);
  for (const absl::Time deadline = absl::Now() + kPatience; HasWriter(file.get());) {
    if (absl::Now() > deadline) {
      return absl::UnavailableError(
          absl::StrCat(path,
                       " is still being written, and may lack some of its rules; try again, and "
                       "replace such files by renaming a whole one over them"));
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  return file;
}

}  // namespace rdmashim::policy
