#include "broker/dispatch.h"

#include <sys/syscall.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "broker/core/passed_fds.h"
#include "broker/core/workers.h"
#include "broker/serve/export.h"
#include "broker/serve/gpu.h"
#include "broker/serve/new_files.h"
#include "broker/serve/own_ruleset.h"
#include "broker/serve/process.h"
#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

using protocol::Op;
using protocol::Selector;

enum class SessionUse : uint8_t { kNone, kRequired };
enum class WhenStuck : uint8_t { kRefuse, kServe };

using Repeatable = void (*)(Sandbox&, const Call&);
using Once = Result (*)(Sandbox&, const Call&);

// An op either answers for itself, and may safely be repeated, or has effects and runs once.
struct Handler {
  Op op;
  SessionUse session;
  WhenStuck when_stuck;  // see Workers
  Repeatable repeatable = nullptr;
  Once once = nullptr;
};

// Each row hands its op only the parts of the sandbox that it uses.
constexpr auto kHandlers = [] {
  using enum SessionUse;
  using enum WhenStuck;
  using S = Sandbox&;
  using C = const Call&;
  // clang-format off
  return std::to_array<Handler>({
      {Op::kHello, kNone, kServe, [](S s, C c) { Hello(c, s.config, s.sessions); }},
      {Op::kLookupNode, kNone, kServe, [](S s, C c) { c.Reply(s.config.LookUpNode(c.operand)); }},
      {Op::kLookupFolder, kNone, kServe,
       [](S s, C c) { c.Reply(s.config.grant.rdma.ShowsFolder(c.operand) ? 0 : -ENOENT); }},
      {Op::kView, kNone, kServe, [](S s, C c) { GiveView(c, s.config); }},
      {Op::kFinish, kNone, kRefuse, [](S s, C c) { s.Finish(); c.Reply(0); }},
      {Op::kOpenFile, kNone, kRefuse, [](S s, C c) { OpenFile(c, s.config, s.own_rulesets, s.recorder); }},
      {Op::kAttach, kNone, kRefuse, [](S s, C c) { Attach(c, s.config, s.sessions); }},
      {Op::kWindow, kRequired, kRefuse, [](S, C c) { GiveWindow(c); }},
      {Op::kAwaitEvent, kRequired, kRefuse, [](S, C c) { AwaitCmEvent(c); }},
      {Op::kSealed, kRequired, kRefuse, [](S s, C c) { s.verbs.Seal(c); }},
      {Op::kDone, kRequired, kServe, [](S s, C c) { s.verbs.FinishSealed(c); }},

      {Op::kOpenNode, kRequired, kRefuse, nullptr, [](S s, C c) { return s.nodes.Open(c); }},
      {Op::kOpenFdSocket, kRequired, kRefuse, nullptr, [](S, C c) { return OpenFdSocket(c); }},
      {Op::kAdopt, kRequired, kRefuse, nullptr, [](S s, C c) { return s.nodes.Adopt(c); }},
      {Op::kClose, kRequired, kServe, nullptr, [](S, C c) { return CloseNode(c); }},
      {Op::kVerbs, kRequired, kRefuse, nullptr, [](S s, C c) { return s.verbs.Run(c); }},
      {Op::kCm, kRequired, kRefuse, nullptr, [](S s, C c) { return s.cm.Run(c); }},
      {Op::kPassMaps, kRequired, kRefuse, nullptr, [](S s, C c) { return s.verbs.ReceiveMaps(c); }},
      {Op::kPassMemory, kRequired, kRefuse, nullptr,
       [](S s, C c) { return ReceiveMemory(c, s.recorder); }},
      {Op::kExport, kRequired, kRefuse, nullptr,
       [](S s, C c) { return ExportDmabuf(c, s.config.layers(), s.config.grant.gpus, s.recorder); }},
  });
  // clang-format on
}();
static_assert(kHandlers.size() + 2 == static_cast<size_t>(Op::kCount), "all but kGpu and kNetlink");

Result RunOrFail(Once run, Sandbox& sandbox, const Call& call) {
  try {
    return run(sandbox, call);
  } catch (const std::exception&) {
    return -ENOMEM;  // out of memory or threads
  }
}

// A signal makes the kernel abandon a notification and send it again. The sequence number tells
// such a repeat from a new call. The repeat gets the first one's result, whenever that is ready.
void RunOnce(Once run, Sandbox& sandbox, const Call& call, uint64_t sequence) {
  SlotState& slot = call.session->slot(call.slot);
  std::unique_lock lock(slot.mutex);
  if (!call.listener->IsPending(call.notification.id)) return;
  if (slot.running && sequence != slot.sequence) {
    call.Reply(-EBUSY);
    return;
  }
  slot.reply_to = call.notification.id;
  if (slot.running) return;
  // After EINTR nothing has been done, so the repeat must run and not get that result.
  if (sequence != slot.sequence || slot.result == -EINTR) {
    slot.sequence = sequence;
    slot.running = true;
    lock.unlock();
    const Result result = RunOrFail(run, sandbox, call);
    lock.lock();
    slot.running = false;
    slot.result = result;
  }
  const uint64_t id = slot.reply_to;
  const Result result = slot.result;
  lock.unlock();
  call.listener->Reply(id, result);
}

Result RefuseAsStuck(Sandbox& sandbox, const Call& call) {
  if (call.session == nullptr) return -ENOMEM;  // finding out who it is could block too
  call.mailbox().refused = true;
  const std::string reason =
      absl::StrCat(Workers::kMostCommands,
                   " commands are stuck in the broker; see dmesg for a hung device or file system");
  return sandbox.recorder.Refuse(call, {ENOMEM, reason}, {"request"});
}

// The trapped calls that are no ioctl.
void DispatchOther(Sandbox& sandbox, const Call& call, const seccomp_data& data, bool stuck) {
  switch (data.nr) {
    case SYS_socket:
      return sandbox.netlink.Open(call, static_cast<int>(data.args[1]),
                                  data.args[3] == Selector{.op = Op::kNetlink}.Pack());
    case SYS_landlock_restrict_self:
      if (stuck) return call.Reply(RefuseAsStuck(sandbox, call));
      return NoteOwnRuleset(call, sandbox.config, sandbox.own_rulesets);
    case SYS_setrlimit:
    case SYS_prlimit64:
      return KeepLabel(call, sandbox.own_rulesets);
    default:
      if (stuck) return call.ContinueUnless(0);
      return sandbox.bare_netlink.Answer(call, data);
  }
}

void Dispatch(Sandbox& sandbox, const std::shared_ptr<const Listener>& listener,
              const seccomp_notif& received, bool stuck) {
  const auto& [fd, request, operand, selector_word, session_id, sequence] = received.data.args;
  const Selector selector = Selector::Unpack(selector_word);
  Call call = {.listener = listener,
               .notification = {static_cast<pid_t>(received.pid), received.id},
               .fd = static_cast<int>(fd),
               .operand = operand,
               .session = nullptr,
               .slot = selector.slot};
  sandbox.ledger.EndEarlierCalls(call.notification);
  if (received.data.nr != SYS_ioctl) return DispatchOther(sandbox, call, received.data, stuck);

  const auto* handler = std::ranges::find(kHandlers, selector.op, &Handler::op);
  const bool verbs_ioctl = static_cast<uint32_t>(request) == RDMA_VERBS_IOCTL;
  if (Selector::IsOne(selector_word) && selector.version != protocol::kVersion) {
    call.Reply(-protocol::kVersionMismatch);
    return;
  }
  const bool from_shim = Selector::IsOne(selector_word);
  // A real ioctl on an fd that is not open is no command. libcuda makes one as it exits.
  if (!from_shim && static_cast<uint32_t>(request) != protocol::kCallRequest && !stuck &&
      call.IsClosed(call.fd)) {
    return call.Reply(-EBADF);
  }
  if (!verbs_ioctl && static_cast<uint32_t>(request) != protocol::kCallRequest) {
    if (from_shim && selector.op == Op::kGpu && selector.slot < protocol::kSlots) {
      call.session = sandbox.sessions.Find(session_id);
    }
    if (stuck) return call.Reply(RefuseAsStuck(sandbox, call));
    return VetGpuIoctl(call, static_cast<uint32_t>(request), sandbox.config.layers(),
                       sandbox.config.grant.gpus.driver(), sandbox.recorder);
  }
  if (!from_shim || handler == kHandlers.end() || verbs_ioctl != (selector.op == Op::kSealed) ||
      selector.slot >= protocol::kSlots) {
    call.Reply(sandbox.recorder.Refuse(call, DirectCall(), {"ioctl", {{"fd", call.fd}}}));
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
    RunOnce(refuse ? RefuseAsStuck : handler->once, sandbox, call, sequence);
  } else if (refuse) {
    call.Reply(RefuseAsStuck(sandbox, call));
  } else {
    handler->repeatable(sandbox, call);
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
