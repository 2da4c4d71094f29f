#include "audit/destination.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <syslog.h>

#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/path.h"
#include "policy/policy.h"

namespace rdmashim::audit {
namespace {

// Not through syslog(3), which blocks and does not say when a message is lost. It is addressed anew
// each time, as the daemon may have been restarted.
constexpr sockaddr_un kSyslogAddress = {AF_UNIX, "/dev/log"};
constexpr int kAppending = O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
constexpr int kWaitMilliseconds = 100;

const sockaddr* SyslogAddress() { return reinterpret_cast<const sockaddr*>(&kSyslogAddress); }

std::optional<int> InheritedFd(absl::string_view name) {
  if (name == "/dev/stdout") return STDOUT_FILENO;
  if (name == "/dev/stderr") return STDERR_FILENO;
  int fd = 0;
  const bool numbered =
      absl::ConsumePrefix(&name, "/dev/fd/") || absl::ConsumePrefix(&name, "/proc/self/fd/");
  return numbered && absl::SimpleAtoi(name, &fd) ? std::optional(fd) : std::nullopt;
}

absl::Status CannotOpen(const std::string& name) {
  return absl::UnavailableError(absl::StrCat("cannot open the audit log ", name, ": ",
                                             strerror(errno),
                                             "; set audit.file to a writable path"));
}

}  // namespace

bool Destination::IsInherited(const std::string& name) { return InheritedFd(name).has_value(); }

absl::StatusOr<Destination> Destination::Open(const std::string& name) {
  if (name == policy::kSyslog) {
    UniqueFd link(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const timeval timeout = {0, kWaitMilliseconds * 1000};
    setsockopt(link.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (connect(link.get(), SyslogAddress(), sizeof kSyslogAddress) == 0) {
      return Destination(Kind::kSyslog, name, std::move(link));
    }
    return absl::UnavailableError(absl::StrCat("cannot reach syslog at /dev/log: ", strerror(errno),
                                               "; start it, or set audit.file to a path"));
  }
  // Opened anew, a file would have an offset of its own, and the program would write over records.
  const std::optional<int> inherited = InheritedFd(name);
  UniqueFd file(inherited ? fcntl(*inherited, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)
                          : open(name.c_str(), kAppending, 0600));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) return CannotOpen(name);
  if ((fcntl(file.get(), F_GETFL) & O_ACCMODE) == O_RDONLY) {
    errno = EBADF;
    return CannotOpen(name);
  }
  const bool regular = S_ISREG(status.st_mode);
  Destination destination(regular ? Kind::kFile : Kind::kStream, name, std::move(file));
  if (const std::string path = regular && !inherited ? Canonical(name) : ""; !path.empty()) {
    destination.folder_ = UniqueFd(open((ParentOf(path) + "/").c_str(), O_PATH | O_CLOEXEC));
    destination.file_ = BaseName(path);
  }
  return destination;
}

absl::Status Destination::Check(const std::string& name) {
  if (name == policy::kSyslog) return Open(name).status();
  const std::string written = Exists(name) ? name : ParentOf(name) + "/";
  return IsInherited(name) || access(written.c_str(), W_OK) == 0 ? absl::OkStatus()
                                                                 : CannotOpen(name);
}

int Destination::FollowRotation() {
  struct stat ours {};
  struct stat named {};
  if (!folder_ || fstat(fd_.get(), &ours) != 0) return 0;
  if (fstatat(folder_.get(), file_.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
      named.st_dev == ours.st_dev && named.st_ino == ours.st_ino) {
    return 0;
  }
  // The program may have less privilege than the broker, and must not steer it to another file.
  UniqueFd fresh(openat(folder_.get(), file_.c_str(), kAppending | O_NOFOLLOW, 0600));
  const int error = fresh ? EMLINK : errno;
  if (fresh && fstat(fresh.get(), &named) == 0 && S_ISREG(named.st_mode) && named.st_nlink == 1) {
    fd_ = std::move(fresh);
    torn_ = false;
    return 0;
  }
  return ours.st_nlink == 0 ? error : 0;  // under its new name, the old file is still read
}

// In one write, so that sandboxes can share a file.
int Destination::Append(const std::string& record) {
  const std::string line = absl::StrCat(torn_ ? "\n" : "", record, "\n");
  for (std::string_view left = line; !left.empty();) {
    pollfd room = {fd_.get(), POLLOUT, 0};
    const bool begun = left.size() < line.size();
    if (kind_ == Kind::kStream && poll(&room, 1, begun ? -1 : kWaitMilliseconds) == 0)
      return EAGAIN;
    const ssize_t written = write(fd_.get(), left.data(), left.size());
    if (written < 0 && (errno != EAGAIN || !begun)) return errno;
    left.remove_prefix(static_cast<size_t>(std::max<ssize_t>(written, 0)));
    torn_ = !left.empty();
  }
  return 0;
}

int Destination::SendToSyslog(const std::string& record, int flags) const {
  const std::string message =
      absl::StrCat("<", LOG_AUTHPRIV | LOG_NOTICE, ">rdmashim[", getpid(), "]: ", record);
  if (sendto(fd_.get(), message.data(), message.size(), flags, SyslogAddress(),
             sizeof kSyslogAddress) >= 0) {
    return 0;
  }
  if (errno != ECONNREFUSED && errno != ENOENT) return errno;
  // The daemon is being restarted.
  if (flags != MSG_DONTWAIT) poll(nullptr, 0, kWaitMilliseconds);
  return EAGAIN;
}

int Destination::TrySend(const std::string& record) {
  // A stream's O_NONBLOCK may be the program's too, and is not the broker's to set.
  if (kind_ == Kind::kStream) return EAGAIN;
  return kind_ == Kind::kSyslog ? SendToSyslog(record, MSG_DONTWAIT) : Send(record);
}

int Destination::Send(const std::string& record) {
  if (kind_ == Kind::kSyslog) return SendToSyslog(record, 0);
  const int error = FollowRotation();
  return error != 0 ? error : Append(record);
}

}  // namespace rdmashim::audit
