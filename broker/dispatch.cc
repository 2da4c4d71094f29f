#include "broker/dispatch.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/credentials.h"
#include "base/log.h"
#include "broker/core/passed_fds.h"
#include "broker/core/workers.h"
#include "broker/serve/cm.h"
#include "broker/serve/gpu.h"
#include "broker/serve/netlink.h"
#include "broker/serve/nodes.h"
#include "broker/serve/verbs.h"
#include "broker/stages/vetting.h"
#include "protocol/call.h"

#include <sys/syscall.h>

namespace rdmashim::broker {
namespace {

using protocol::Op;
using protocol::Selector;

void Hello(const Call& call) {
  // An exec has closed the process's device fds. Any that it kept are passed again when used.
  call.sandbox.sessions.EndProcess(call.notification.thread);
  const bool same =
      call.operand == 0 || std::ranges::count(call.sandbox.config.fingerprints, call.operand) != 0;
  if (!same) return call.Reply(-EXDEV);
  GiveView(call);
}

void Attach(const Call& call) {
  const absl::StatusOr<Credentials> caller = call.ReadCredentials();
  if (absl::IsAborted(caller.status())) return;
  const absl::StatusOr<std::shared_ptr<Session>> session =
      caller.ok() ? call.sandbox.sessions.Start(caller->process) : caller.status();
  if (!session.ok()) {
    Log(LogLevel::kError, absl::StrCat("cannot serve thread ", call.notification.thread, ": ",
                                       session.status().message()));
    call.Reply(-ENOMEM);
    return;
  }
  protocol::Mailbox& mailbox = (*session)->mailbox();
  const policy::Rules& rules = call.sandbox.config.rules;
  static_assert(sizeof rules <= sizeof mailbox.rules);
  std::memcpy(mailbox.rules.data(), &rules, sizeof rules);
  mailbox.early_check = call.sandbox.config.early_check();
  mailbox.hides_dmabuf = call.sandbox.config.policy.enforce() && !rules.dmabuf;
  call.listener->ReplyWithFd(call.notification.id, (*session)->mailbox_fd(), true);
}

void Flush(const Call& call) {
  call.sandbox.auditor.Flush();
  call.Reply(0);
}

void GiveWindow(const Call& call) {
  call.listener->ReplyWithFd(call.notification.id, call.session->window().fd(), true);
}

enum class SessionUse : uint8_t { kNone, kRequired };
enum class WhenStuck : uint8_t { kRefuse, kServe };

// An op either answers for itself, and may safely be repeated, or has effects and runs once.
struct Handler {
  Op op;
  SessionUse session;
  void (*repeatable)(const Call&);
  Result (*once)(const Call&);
  WhenStuck when_stuck = WhenStuck::kRefuse;  // see Workers
};

constexpr auto kHandlers = std::to_array<Handler>({
    {Op::kHello, SessionUse::kNone, Hello, nullptr, WhenStuck::kServe},
    {Op::kLookupNode, SessionUse::kNone, LookupNode, nullptr, WhenStuck::kServe},
    {Op::kView, SessionUse::kNone, GiveView, nullptr, WhenStuck::kServe},
    {Op::kFlush, SessionUse::kNone, Flush, nullptr, WhenStuck::kServe},
    {Op::kOpenFile, SessionUse::kNone, OpenFile, nullptr},
    {Op::kAttach, SessionUse::kNone, Attach, nullptr},
    {Op::kWindow, SessionUse::kRequired, GiveWindow, nullptr},
    {Op::kAwaitEvent, SessionUse::kRequired, AwaitCmEvent, nullptr},
    {Op::kOpenNode, SessionUse::kRequired, nullptr, OpenNode},
    {Op::kOpenFdSocket, SessionUse::kRequired, nullptr, OpenFdSocket},
    {Op::kAdopt, SessionUse::kRequired, nullptr, Adopt},
    {Op::kClose, SessionUse::kRequired, nullptr, Close, WhenStuck::kServe},
    {Op::kVerbs, SessionUse::kRequired, nullptr, RunVerbs},
    {Op::kCm, SessionUse::kRequired, nullptr, RunCm},
    {Op::kSealed, SessionUse::kRequired, SealVerbs, nullptr},
    {Op::kDone, SessionUse::kRequired, FinishSealed, nullptr, WhenStuck::kServe},
    {Op::kPassMemory, SessionUse::kRequired, nullptr, ReceiveMemory},
    {Op::kExport, SessionUse::kRequired, nullptr, ExportDmabuf},
});
static_assert(kHandlers.size() + 1 == static_cast<size_t>(Op::kCount), "all but Op::kGpu");

Result RunOrFail(Result (*run)(const Call&), const Call& call) {
  try {
    return run(call);
  } catch (const std::exception&) {
    return -ENOMEM;  // out of memory or threads
  }
}

// A signal makes the kernel abandon a notification and send it again. The sequence number tells
// such a repeat from a new call. The repeat gets the first one's result, whenever that is ready.
void RunOnce(const Call& call, uint64_t sequence, Result (*run)(const Call&)) {
  SlotState& slot = call.session->slot(call.slot);
  std::unique_lock lock(slot.mutex);
  if (!call.listener->IsPending(call.notification.id)) return;
  if (slot.running && sequence != slot.sequence) {
    call.Reply(-EBUSY);
    return;
  }
  slot.reply_to = call.notification.id;
  if (slot.running) return;
  // EINTR says that nothing was done.
  if (sequence != slot.sequence || slot.result == -EINTR) {
    slot.sequence = sequence;
    slot.running = true;
    lock.unlock();
    const Result result = RunOrFail(run, call);
    lock.lock();
    slot.running = false;
    slot.result = result;
  }
  const uint64_t id = slot.reply_to;
  const Result result = slot.result;
  lock.unlock();
  call.listener->Reply(id, result);
}

void RefuseDirectCall(const Call& call) {
  Vetting vetting(call, "ioctl", {{"fd", call.fd}});
  call.Reply(vetting.Finish(vetting.RejectAsDirect()));
}

Result RefuseAsStuck(const Call& call) {
  if (call.session == nullptr) return -ENOMEM;  // finding out who it is could block too
  call.mailbox().refused = true;
  Vetting vetting(call, "request", nullptr);
  return vetting.Finish(vetting.Reject(
      ENOMEM,
      absl::StrCat(
          Workers::kMostCommands,
          " commands are stuck in the broker; see dmesg for a hung device or file system")));
}

void Dispatch(Sandbox& sandbox, const std::shared_ptr<const Listener>& listener,
              const seccomp_notif& received, bool stuck) {
  const auto& [fd, request, operand, selector_word, session_id, sequence] = received.data.args;
  const Selector selector = Selector::Unpack(selector_word);
  Call call = {.sandbox = sandbox,
               .listener = listener,
               .notification = {static_cast<pid_t>(received.pid), received.id},
               .fd = static_cast<int>(fd),
               .operand = operand,
               .session = nullptr,
               .slot = selector.slot};
  sandbox.ledger.EndEarlierCalls(call.notification);
  if (received.data.nr == SYS_socket) return OpenNetlink(call, static_cast<int>(request));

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
    if (stuck) return call.Reply(RefuseAsStuck(call));
    return VetGpuIoctl(call, static_cast<uint32_t>(request));
  }
  if (!Selector::IsOne(selector_word) || handler == kHandlers.end() ||
      verbs_ioctl != (selector.op == Op::kSealed) || selector.slot >= protocol::kSlots) {
    RefuseDirectCall(call);
    return;
  }
  if (handler->session == SessionUse::kRequired) {
    call.session = sandbox.sessions.Find(session_id);
    if (call.session == nullptr) {
      call.Reply(-ESTALE);
      return;
    }
  }
  const bool refuse = stuck && handler->when_stuck == WhenStuck::kRefuse;
  if (handler->once != nullptr) {
    RunOnce(call, sequence, refuse ? RefuseAsStuck : handler->once);
  } else if (refuse) {
    call.Reply(RefuseAsStuck(call));
  } else {
    handler->repeatable(call);
  }
}

}  // namespace

bool Serve(Sandbox& sandbox, const std::shared_ptr<const Listener>& listener,
           std::function<void()> hung_up) {
  const auto workers = std::make_shared<Workers>(
      listener, [&sandbox, listener](const seccomp_notif& call, bool stuck) {
        Dispatch(sandbox, listener, call, stuck);
      });
  return sandbox.loop.Once(listener->fd(), 0,
                           [workers, hung_up = std::move(hung_up)] {
                             hung_up();
                             workers->Stop();
                           }) != 0 &&
         workers->Start();
}

}  // namespace rdmashim::broker
