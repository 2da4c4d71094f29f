#include "broker/session/call.h"

#include <sys/stat.h>
#include <sys/syscall.h>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/log.h"
#include "confine/guarded_nodes.h"

namespace rdmashim::broker {

void Call::ContinueUnless(Result refusal) const {
  if (refusal != 0) return Reply(refusal);
  listener->Continue(notification.id);
}

absl::StatusOr<Credentials> Call::ReadCredentials() const {
  absl::StatusOr<Credentials> caller = Credentials::Read(notification.thread);
  if (!listener->IsPending(notification.id)) return absl::AbortedError("the call was abandoned");
  return caller;
}

Result Call::AsCaller(const std::function<Result()>& work) const {
  const absl::StatusOr<Credentials> caller = ReadCredentials();
  if (absl::IsAborted(caller.status())) return -EINTR;
  Result result = -EACCES;
  return caller.ok() && caller->Impersonate([&] { result = work(); }) ? result : -EACCES;
}

UniqueFd Call::CopyFd(int number) const {
  const absl::StatusOr<Credentials> caller = Credentials::Read(notification.thread);
  const UniqueFd pidfd(syscall(SYS_pidfd_open, caller.ok() ? caller->process : 0, 0));
  if (pidfd && listener->IsPending(notification.id)) {
    return UniqueFd(syscall(SYS_pidfd_getfd, pidfd.get(), number, 0));
  }
  errno = ESRCH;
  return {};
}

bool Call::IsClosed(int number) const {
  const std::string folder = absl::StrCat("/proc/", notification.thread, "/fd/");
  struct stat status {};
  return lstat(absl::StrCat(folder, number).c_str(), &status) != 0 && errno == ENOENT &&
         Exists(folder);
}

bool Call::MayBeAmong(std::span<const protocol::NodePattern> nodes, int number) const {
  struct stat status {};
  return stat(absl::StrCat("/proc/", notification.thread, "/fd/", number).c_str(), &status) != 0 ||
         (S_ISCHR(status.st_mode) && confine::IsAmong(nodes, status.st_rdev));
}

void Call::LeaveMessage(std::string_view message) const {
  if (message.empty()) return;
  if (session == nullptr) {
    // A container's broker has no stderr. Only a pipe or a terminal is sure to take the broker's
    // write as it would the program's.
    const UniqueFd theirs = CopyFd(STDERR_FILENO);
    struct stat status {};
    const bool usable = fstat(theirs.get(), &status) == 0 &&
                        (S_ISFIFO(status.st_mode) || isatty(theirs.get()) == 1);
    Log(LogLevel::kWarn, message, usable ? theirs.get() : STDERR_FILENO);
    return;
  }
  auto& line = mailbox().message;
  line[message.copy(line.data(), line.size() - 1)] = '\0';
}

}  // namespace rdmashim::broker
