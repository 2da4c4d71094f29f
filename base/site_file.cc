#include "base/site_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/files.h"
#include "base/status_macros.h"

namespace rdmashim {
namespace {

constexpr absl::Duration kWriterTimeout = absl::Seconds(3);

// NFS and SMB refuse a lease unless their server has granted one, even if there is no writer.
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
         absl::AbsDuration(absl::Now() - absl::TimeFromTimespec(status.st_mtim)) <
             kWriterTimeout / 2;
}

absl::StatusOr<UniqueFd> OpenWithoutWriters(const std::string& path) {
  UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return absl::ErrnoToStatus(errno, "cannot read " + path);
  // A writer's open signals the holder of a lease. SIGIO would kill it, and SIGURG is ignored.
  fcntl(file.get(), F_SETSIG, SIGURG);
  for (const absl::Time deadline = absl::Now() + kWriterTimeout; HasWriter(file.get());) {
    if (absl::Now() > deadline) {
      return absl::UnavailableError(
          path +
          " is still being written, and may be incomplete; try again, and "
          "replace such files by renaming a whole one over them");
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  return file;
}

}  // namespace

absl::Status ForEachSiteLine(const std::string& path, size_t max_bytes,
                             absl::FunctionRef<absl::Status(absl::string_view)> visit) {
  ASSIGN_OR_RETURN(const UniqueFd file, OpenWithoutWriters(path));
  std::array<char, 16384> chunk;
  std::string line;
  size_t total = 0;
  while (const ssize_t size = read(file.get(), chunk.data(), chunk.size())) {
    if (size < 0) return absl::ErrnoToStatus(errno, "cannot read " + path);
    absl::string_view rest(chunk.data(), static_cast<size_t>(size));
    total += rest.size();
    if (total > max_bytes) return absl::OutOfRangeError(path + " is too large");
    for (size_t end = 0; (end = rest.find('\n')) != rest.npos; rest.remove_prefix(end + 1)) {
      RETURN_IF_ERROR(visit(line.append(rest.data(), end + 1)));
      line.clear();
    }
    line.append(rest.data(), rest.size());
  }
  return line.empty() ? absl::OkStatus() : visit(line);
}

absl::StatusOr<std::string> ReadSiteFile(const std::string& path, size_t max_bytes) {
  std::string text;
  RETURN_IF_ERROR(ForEachSiteLine(path, max_bytes, [&](absl::string_view line) {
    text.append(line.data(), line.size());
    return absl::OkStatus();
  }));
  return text;
}

absl::StatusOr<std::string> ReadSiteSetting(const std::string& path) {
  if (!Exists(path)) return "";
  ASSIGN_OR_RETURN(const std::string text, ReadSiteFile(path));
  return std::string(
      absl::StripAsciiWhitespace(absl::StripPrefix(text.substr(0, text.find('\n')), "\ufeff")));
}

}  // namespace rdmashim
