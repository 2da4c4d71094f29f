#include "broker/serve/process.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace rdmashim::broker {

void Hello(const Call& call, const Config& config, Sessions& sessions) {
  // An exec has closed the process's device fds. Any that it kept are passed again when used.
  sessions.EndProcess(call.notification.thread);
  if (call.operand != 0 && !config.files.Obeys(call.operand)) return call.Reply(-EXDEV);
  GiveView(call, config);
}

void Attach(const Call& call, const Config& config, Sessions& sessions,
            const std::shared_ptr<audit::Auditor>& auditor, uint64_t member) {
  const absl::StatusOr<Credentials> caller = call.ReadCredentials();
  if (absl::IsAborted(caller.status())) return;
  const absl::StatusOr<std::shared_ptr<Session>> session =
      caller.ok()
          ? sessions.Start({audit::Identity::Of(caller->process), auditor, member, call.member})
          : caller.status();
  if (!session.ok()) {
    Log(LogLevel::kError, absl::StrCat("cannot serve thread ", call.notification.thread, ": ",
                                       session.status().message()));
    return call.Reply(-ENOMEM);
  }
  protocol::Mailbox& mailbox = (*session)->mailbox();
  const policy::RequestRules& rules = config.rules;
  static_assert(sizeof rules <= sizeof mailbox.rules);
  std::memcpy(mailbox.rules.data(), &rules, sizeof rules);
  mailbox.early_check = config.early_check();
  config.TellShim(mailbox);
  call.listener->ReplyWithFd(call.notification.id, (*session)->mailbox_fd(), true);
}

void GiveView(const Call& call, const Config& config) {
  call.listener->ReplyWithFd(call.notification.id, config.view->fd(), true);
}

void GiveWindow(const Call& call) {
  call.listener->ReplyWithFd(call.notification.id, call.session->window().fd(), true);
}

}  // namespace rdmashim::broker
