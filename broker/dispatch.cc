#include "broker/dispatch.h"

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "broker/caller.h"
#include "broker/log.h"
#include "broker/serve_cm.h"
#include "broker/serve_files.h"
#include "broker/serve_gpu.h"
#include "broker/serve_verbs.h"
#include "broker/serve_view.h"
#include "broker/threads.h"
#include "broker/vetting.h"
#include "protocol/call.h"

#include <sys/syscall.h>

namespace rdmashim::broker {
namespace {

using protocol::LogLevel;
using protocol::Op;
using protocol::Selector;

void Hello(const Call& call) {
  // An exec has closed the process's device fds. Any that it kept are borrowed again when used.
  call.sandbox.sessions.EndProcess(call.ticket.thread);
  const bool same =
      call.operand == 0 || std::ranges::count(call.sandbox.config.fingerprints, call.operand) != 0;
  if (!same) return call.Reply(-EXDEV);
  GiveView(call);
}

void Attach(const Call& call) {
  const absl::StatusOr<Caller> caller = Caller::Read(call.ticket.thread);
  if (!call.listener->IsPending(call.ticket.id)) return;
  const absl::StatusOr<std::shared_ptr<Session>> session =
      caller.ok() ? call.sandbox.sessions.Start(caller->process) : caller.status();
  if (!session.ok()) {
    Log(LogLevel::kError,
        absl::StrCat("cannot serve thread ", call.ticket.thread, ": ", session.status().message()));
    call.Reply(-ENOMEM);
    return;
  }
  protocol::Mailbox& mailbox = (*session)->mailbox();
  const policy::Rules& rules = call.sandbox.config.policy.rules;
  static_assert(sizeof rules <= sizeof mailbox.rules);
  std::memcpy(mailbox.rules.data(), &rules, sizeof rules);
  mailbox.early_check = call.sandbox.config.early_check();
  mailbox.hides_dmabuf = call.sandbox.config.policy.enforce && !rules.dmabuf;
  call.listener->ReplyWithFd(call.ticket.id, (*session)->mailbox_fd(), true);
}

void Flush(const Call& call) {
  call.sandbox.auditor.Flush();
  call.Reply(0);
}

void GiveWindow(const Call& call) {
  call.listener->ReplyWithFd(call.ticket.id, call.session->window().fd(), true);
}

// An op either answers for itself, and may safely be repeated, or has effects and runs once.
struct Handler {
  Op op;
  bool needs_session;
  void (*repeatable)(const Call&);
  Result (*once)(const Call&);
};

constexpr auto kHandlers = std::to_array<Handler>({
    {Op::kHello, false, Hello, nullptr},
    {Op::kLookupNode, false, LookupNode, nullptr},
    {Op::kView, false, GiveView, nullptr},
    {Op::kFlush, false, Flush, nullptr},
    {Op::kOpenFile, false, OpenFile, nullptr},
    {Op::kAttach, false, Attach, nullptr},
    {Op::kWindow, true, GiveWindow, nullptr},
    {Op::kAwaitEvent, true, AwaitCmEvent, nullptr},
    {Op::kOpenNode, true, nullptr, OpenNode},
    {Op::kBorrow, true, nullptr, Borrow},
    {Op::kAdopt, true, nullptr, Adopt},
    {Op::kClose, true, nullptr, Close},
    {Op::kVerbs, true, nullptr, RunVerbs},
    {Op::kCm, true, nullptr, RunCm},
    {Op::kSealed, true, SealVerbs, nullptr},
    {Op::kDone, true, FinishSealed, nullptr},
    {Op::kLendMemory, true, nullptr, AdoptMemory},
    {Op::kExport, true, nullptr, ExportDmabuf},
});
static_assert(kHandlers.size() + 1 == static_cast<size_t>(Op::kCount), "all but Op::kGpu");

// A signal makes the kernel abandon a notification and send it again. The sequence number tells
// such a repeat from a new call. The repeat gets the first one's result, whenever that is ready.
void RunOnce(const Call& call, uint64_t sequence, Result (*run)(const Call&)) {
  SlotState& slot = call.session->slot(call.slot);
  std::unique_lock lock(slot.mutex);
  if (!call.listener->IsPending(call.ticket.id)) return;
  if (slot.running && sequence != slot.sequence) {
    call.Reply(-EBUSY);
    return;
  }
  slot.reply_to = call.ticket.id;
  if (slot.running) return;
  // EINTR says that nothing was done.
  if (sequence != slot.sequence || slot.result == -EINTR) {
    slot.sequence = sequence;
    slot.running = true;
    Result result = -ENOMEM;
    const absl::Cleanup finish = [&] {
      lock.lock();
      slot.running = false;
      slot.result = result;
    };
    lock.unlock();
    result = run(call);
  }
  const uint64_t id = slot.reply_to;
  const Result result = slot.result;
  lock.unlock();
  call.listener->Reply(id, result);
}

void RefuseDirectCall(const Call& call) {
  Vetting vetting(call, "ioctl", {{"fd", call.fd}});
  vetting.Reject(EACCES, "it was made directly; call libc's ioctl, with librdmashim.so preloaded");
  call.Reply(vetting.Finish());
}

void Dispatch(Sandbox& sandbox, const std::shared_ptr<const Listener>& listener,
              const seccomp_notif& notification) {
  const auto& [fd, request, operand, selector_word, session_id, sequence] = notification.data.args;
  const Selector selector = Selector::Unpack(selector_word);
  Call call = {.sandbox = sandbox,
               .listener = listener,
               .ticket = {static_cast<pid_t>(notification.pid), notification.id},
               .fd = static_cast<int>(fd),
               .operand = operand,
               .session = nullptr,
               .slot = selector.slot};
  sandbox.ledger.Observe(call.ticket);
  if (notification.data.nr == SYS_socket) return OpenNetlink(call, static_cast<int>(request));

  const auto* handler = std::ranges::find(kHandlers, selector.op, &Handler::op);
  const bool verbs_ioctl = static_cast<uint32_t>(request) == RDMA_VERBS_IOCTL;
  if (Selector::IsOne(selector_word) && selector.version != protocol::kVersion) {
    call.Reply(-protocol::kVersionMismatch);
    return;
  }
  if (!verbs_ioctl && static_cast<uint32_t>(request) != protocol::kCallRequest) {
    if (Selector::IsOne(selector_word) && selector.op == Op::kGpu &&
        selector.slot < protocol::kSlots) {
      call.session = sandbox.sessions.Find(session_id);
    }
    return VetGpuIoctl(call, static_cast<uint32_t>(request));
  }
  if (!Selector::IsOne(selector_word) || handler == kHandlers.end() ||
      verbs_ioctl != (selector.op == Op::kSealed) || selector.slot >= protocol::kSlots) {
    RefuseDirectCall(call);
    return;
  }
  if (handler->needs_session) {
    call.session = sandbox.sessions.Find(session_id);
    if (call.session == nullptr) {
      call.Reply(-ESTALE);
      return;
    }
  }
  if (handler->once != nullptr) {
    RunOnce(call, sequence, handler->once);
  } else {
    handler->repeatable(call);
  }
}

}  // namespace

bool Serve(Sandbox& sandbox, const std::shared_ptr<const Listener>& listener,
           std::function<void()> deserted) {
  const auto workers = std::make_shared<Workers>(
      listener,
      [&sandbox, listener](const seccomp_notif& call) { Dispatch(sandbox, listener, call); });
  return sandbox.loop.Once(listener->fd(), 0,
                           [workers, deserted = std::move(deserted)] {
                             deserted();
                             workers->Stop();
                           }) != 0 &&
         workers->Start();
}

}  // namespace rdmashim::broker
