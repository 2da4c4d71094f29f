#include "audit/log.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <syslog.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "policy/policy.h"

namespace rdmashim::audit {
namespace {

// Not through syslog(3), which blocks and does not say when a message is lost. It is addressed anew
// each time, as the daemon may have been restarted.
constexpr sockaddr_un kSyslogAddress = {AF_UNIX, "/dev/log"};
const sockaddr* SyslogAddress() { return reinterpret_cast<const sockaddr*>(&kSyslogAddress); }

}  // namespace

absl::StatusOr<AuditLog> AuditLog::Open(const std::string& destination) {
  if (destination == policy::kSyslog) {
    UniqueFd link(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (connect(link.get(), SyslogAddress(), sizeof kSyslogAddress) == 0) {
      return AuditLog(destination, std::move(link));
    }
    return absl::UnavailableError(absl::StrCat("cannot reach syslog at /dev/log: ", strerror(errno),
                                               "; start it, or set audit.file to a path"));
  }
  UniqueFd file(open(destination.c_str(),
                     O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0600));
  if (file) return AuditLog(destination, std::move(file));
  return absl::UnavailableError(absl::StrCat("cannot open the audit log ", destination, ": ",
                                             strerror(errno),
                                             "; set audit.file to a writable path"));
}

int AuditLog::Write(const std::string& record) {
  if (destination_ == policy::kSyslog) {
    const std::string message =
        absl::StrCat("<", LOG_AUTHPRIV | LOG_NOTICE, ">rdmashim[", getpid(), "]: ", record);
    return sendto(fd_.get(), message.data(), message.size(), 0, SyslogAddress(),
                  sizeof kSyslogAddress) < 0
               ? errno
               : 0;
  }
  // In one write, so that sandboxes can share a file.
  const std::string line = absl::StrCat(torn_ ? "\n" : "", record, "\n");
  const ssize_t written = write(fd_.get(), line.data(), line.size());
  if (written < 0) return errno;
  torn_ = static_cast<size_t>(written) < line.size();
  return torn_ ? ENOSPC : 0;
}

absl::StatusOr<std::optional<AuditLog>> OpenAuditLog(const policy::Policy& policy) {
  if (policy.audit_file().empty()) return std::optional<AuditLog>();
  absl::StatusOr<AuditLog> log = AuditLog::Open(policy.audit_file());
  if (!log.ok()) return log.status();
  return std::optional(*std::move(log));
}

}  // namespace rdmashim::audit
