#include "broker/core/call.h"

#include "base/log.h"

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

void Call::LeaveMessage(std::string_view message) const {
  if (message.empty()) return;
  if (session == nullptr) {
    Log(LogLevel::kWarn, message);
    return;
  }
  auto& line = mailbox().message;
  line[message.copy(line.data(), line.size() - 1)] = '\0';
}

}  // namespace rdmashim::broker
