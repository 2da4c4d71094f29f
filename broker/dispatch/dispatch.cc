#include "broker/dispatch/dispatch.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "broker/dispatch/once.h"
#include "broker/dispatch/poller.h"
#include "broker/notify/workers.h"
#include "broker/nvidia/export.h"
#include "broker/nvidia/gpu.h"
#include "broker/nvidia/gpu_strict.h"
#include "broker/rdma/shown_gids.h"
#include "broker/serve/new_files.h"
#include "broker/serve/own_ruleset.h"
#include "broker/serve/process.h"
#include "broker/serve/refusals.h"
#include "broker/session/passed_fds.h"
#include "broker/state/snapshot.h"
#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

using protocol::Op;
using protocol::Selector;

enum class SessionUse : uint8_t { kNone, kRequired };
enum class WhenStuck : uint8_t { kRefuse, kServe };

using Repeatable = void (*)(Member&, Generation&, const Call&);

// An op either answers for itself, and may safely be repeated, or has effects and runs once.
struct Handler {
  Op op;
  SessionUse session;
  WhenStuck when_stuck;  // see Workers
  Repeatable repeatable = nullptr;
  Once once = nullptr;
};

// PID 1 is about to exit, which kills the broker. The flows are kept, in case that is a lie.
void FinishAll(Member& member, const Call& call) {
  member.resources.AwaitAnswers();
  static std::atomic<bool> recorded = false;
  if (HasThread(1, call.notification.thread) && !recorded.exchange(true)) {
    RecordEndings(member);
    member.resources.RecordEnds(false);
    member.Summarize(audit::Auditor::Stage::kEnded);
  }
  member.Finish();
  call.Reply(0);
}

// Op::kNarrow. The caller's memfd has the request, and takes the reason for a refusal.
void Narrow(const Call& call, const std::shared_ptr<Member>& root) {
  if (!root->start->scope.deployment.shared) return call.Reply(-EXDEV);
  const MayBlock compiling;
  // Only memory has seals. Reading any other file could block.
  const UniqueFd file = call.CopyFd(call.fd);
  constexpr size_t kMostBytes = (1 << 20) + (1 << 16);
  std::string request(kMostBytes, '\0');
  const ssize_t size =
      fcntl(file.get(), F_GET_SEALS) < 0 ? -1 : pread(file.get(), request.data(), kMostBytes, 0);
  if (size < 0 || size == kMostBytes) return call.Reply(-EBADF);
  request.resize(static_cast<size_t>(size));
  const absl::Status status = root->resources.launches.Enter(
      call.notification.thread, root, request,
      [&] { return call.listener->IsPending(call.notification.id); });
  const std::string why(status.message());
  if (!status.ok() && call.listener->IsPending(call.notification.id))
    std::ignore = pwrite(file.get(), why.c_str(), why.size() + 1, 0);
  call.Reply(status.ok() ? 0 : -EINVAL);
}

// Each row hands its op only the parts of the member that it uses. The commonest come first.
constexpr auto kHandlers = [] {
  using enum SessionUse;
  using enum WhenStuck;
  using M = Member&;
  using G = Generation&;
  using C = const Call&;
  // clang-format off
  return std::to_array<Handler>({
      {Op::kSealed, kRequired, kRefuse, [](M, G g, C c) { g.verbs.Seal(c); }},
      {Op::kDone, kRequired, kServe, [](M, G g, C c) { g.verbs.FinishSealed(c); }},
      {Op::kVerbs, kRequired, kRefuse, nullptr, [](G g, C c) { return g.verbs.Run(c); }},
      {Op::kCm, kRequired, kRefuse, nullptr, [](G g, C c) { return g.cm.Run(c); }},

      {Op::kHello, kNone, kServe, [](M, G g, C c) { Hello(c, g.config, g.resources.sessions); }},
      {Op::kLookupNode, kNone, kServe, [](M, G g, C c) { c.Reply(g.config.LookUpNode(c.operand)); }},
      {Op::kLookupFolder, kNone, kServe,
       [](M, G g, C c) { c.Reply(g.config.grant.rdma.ShowsFolder(c.operand) ? 0 : -ENOENT); }},
      {Op::kLookupGid, kNone, kRefuse, [](M, G g, C c) { c.Reply(LookUpGid(g.needs_context, c.operand)); }},
      {Op::kView, kNone, kServe, [](M, G g, C c) { GiveView(c, g.config); }},
      {Op::kLosses, kNone, kServe, [](M m, G, C c) { c.Reply(LossesOf(*m.start)); }},
      {Op::kFinish, kNone, kRefuse, [](M m, G, C c) { FinishAll(m, c); }},
      {Op::kOpenFile, kNone, kRefuse,
       [](M m, G, C c) { OpenFile(c, *m.start, m.resources.labels, m.fixed_recorder); }},
      {Op::kAttach, kNone, kRefuse,
       [](M m, G g, C c) { Attach(c, g.config, m.resources.sessions, m.auditor, m.id); }},
      {Op::kWindow, kRequired, kRefuse, [](M, G, C c) { GiveWindow(c); }},
      {Op::kAwaitEvent, kRequired, kRefuse, [](M, G, C c) { AwaitCmEvent(c); }},
      {Op::kEndWait, kRequired, kServe, [](M, G, C c) { EndCmWait(c); }},

      {Op::kOpenNode, kRequired, kRefuse, nullptr, [](G g, C c) { return g.nodes.Open(c); }},
      {Op::kOpenFdSocket, kRequired, kRefuse, nullptr, [](G, C c) { return OpenFdSocket(c); }},
      {Op::kAdopt, kRequired, kRefuse, nullptr, [](G g, C c) { return g.nodes.Adopt(c); }},
      {Op::kClose, kRequired, kServe, nullptr, [](G, C c) { return CloseNode(c); }},
      {Op::kPassMaps, kRequired, kRefuse, nullptr, [](G g, C c) { return g.verbs.ReceiveMaps(c); }},
      {Op::kPassMemory, kRequired, kRefuse, nullptr,
       [](G g, C c) { return ReceiveMemory(c, g.recorder); }},
      {Op::kExport, kRequired, kRefuse, nullptr,
       [](G g, C c) { return ExportDmabuf(c, g.config.layers(), g.config.grant.gpus, g.recorder); }},
      {Op::kGpuCopy, kRequired, kRefuse, nullptr,
       [](G g, C c) { return RunGpuCopy(c, g.config.layers(), g.config.grant.gpus, g.recorder); }},
  });
  // clang-format on
}();
static_assert(kHandlers.size() + 4 == static_cast<size_t>(Op::kCount),
              "all but kGpu, kGpuSealed, kNetlink and kNarrow");

// An observed member has no other op. The broker runs nothing for it, and so lends it nothing.
constexpr auto kObservedHandlers = [] {
  using enum SessionUse;
  using enum WhenStuck;
  using G = Generation&;
  using C = const Call&;
  const auto same = [](Op op) { return *std::ranges::find(kHandlers, op, &Handler::op); };
  // clang-format off
  return std::to_array<Handler>({
      {Op::kVerbs, kRequired, kRefuse, nullptr, [](G g, C c) { return g.verbs.Observe(c); }},
      {Op::kDone, kRequired, kRefuse, nullptr, [](G g, C c) { return g.verbs.FinishObserved(c); }},
      {Op::kCm, kRequired, kRefuse, nullptr, [](G g, C c) { return g.cm.Observe(c); }},
      {Op::kGpu, kRequired, kRefuse, nullptr,
       [](G g, C c) { return ObserveGpuIoctl(c, g.config, g.recorder); }},
      {Op::kAdopt, kRequired, kRefuse, nullptr, [](G g, C c) { return g.nodes.Observe(c); }},
      {Op::kLookupNode, kNone, kServe,
       [](Member&, G g, C c) { c.Reply(g.nodes.IsWorthObserving(c.operand) ? 0 : -ENODEV); }},
      same(Op::kHello), same(Op::kView), same(Op::kLosses), same(Op::kFinish), same(Op::kAttach),
      same(Op::kOpenFdSocket), same(Op::kClose),
  });
  // clang-format on
}();

bool MayBePosted(Op op) { return op == Op::kVerbs || op == Op::kCm; }

// `call` is the last of a burst, and `labels` is ProcessLabels::changes from before its member was
// looked up.
ServePosted ServerAfter(Call call, Member& member, uint64_t labels) {
  call.polled_for = std::exchange(call.notification.thread, 0);
  call.operand = 0;
  return [call = std::move(call), &member, labels](const protocol::Posted& posted) mutable {
    const uint64_t sequence = posted.sequence;
    const Op op = posted.op;
    call.fd = posted.fd;
    // The process may have entered a launch.
    return MayBePosted(op) && member.resources.labels.changes() == labels &&
           RunPosted(std::ranges::find(kHandlers, op, &Handler::op)->once, *member.Enter(), call,
                     sequence);
  };
}

Result RefuseAsStuck(Generation& services, const Call& call) {
  if (call.session == nullptr) return -ENOMEM;  // finding out who it is could block too
  call.mailbox().refused = true;
  const std::string reason =
      absl::StrCat(Workers::kMostCommands,
                   " commands are stuck in the broker; see dmesg for a hung device or file system");
  return services.recorder.Refuse(call, {ENOMEM, reason}, {"request"});
}

// The trapped calls that are no ioctl.
void DispatchOther(const std::shared_ptr<Generation>& services, Call call, const seccomp_data& data,
                   bool stuck) {
  ProcessLabels& labels = services->resources.labels;
  switch (data.nr) {
    case SYS_socket:
      call.generation = services;
      return services->netlink.Open(call, static_cast<int>(data.args[1]),
                                    data.args[3] == Selector{.op = Op::kNetlink}.Pack());
    case SYS_landlock_restrict_self:
      if (stuck) return call.Reply(RefuseAsStuck(*services, call));
      return NoteOwnRuleset(call, services->config, labels);
    case SYS_setrlimit:
    case SYS_prlimit64:
      if (stuck) return call.Reply(-EPERM);
      return KeepLabel(call, services->config, labels, services->recorder);
    default:
      if (stuck) return call.ContinueUnless(0);
      return services->bare_netlink.Answer(call, data);
  }
}

// A real NVIDIA ioctl, or another driver's that has the same number.
void DispatchGpu(Generation& services, const Call& call, uint32_t request, bool sealed,
                 bool stuck) {
  if (stuck) return call.Reply(RefuseAsStuck(services, call));
  const Config& config = services.config;
  if (!config.grant.gpus.reachable() && call.MayBeAmong(config.guarded, call.fd)) {
    return call.Reply(services.recorder.Refuse(call, HasNoDevice(), {"ioctl", {{"fd", call.fd}}}));
  }
  (sealed ? SealGpuIoctl : VetGpuIoctl)(call, request, config.layers(), config.grant.gpus.driver(),
                                        services.recorder);
}

void DispatchOp(Member& member, Generation& services, const Handler& handler, const Call& call,
                uint64_t sequence, bool stuck) {
  if (handler.session == SessionUse::kRequired && call.session == nullptr) {
    return call.Reply(-ESTALE);
  }
  const bool refuse = stuck && handler.when_stuck == WhenStuck::kRefuse;
  if (handler.once != nullptr) {
    RunOnce(refuse ? RefuseAsStuck : handler.once, services, call, sequence);
  } else if (refuse) {
    call.Reply(RefuseAsStuck(services, call));
  } else {
    handler.repeatable(member, services, call);
  }
}

// Returns whether it has answered. An observed member's call is recorded, and goes on.
bool AnswerIfNeverAllowed(const Member& root, const Call& call, const seccomp_data& data,
                          bool stuck) {
  const bool observed = root.start->scope.observed;
  // First, as another ABI's call numbers mean other things.
  if (const confine::Refusal* refusal = confine::RefusalOf(data)) {
    if (!stuck) RecordTrapped(call, data, *refusal, root.fixed_recorder);
    call.ContinueUnless(observed ? 0 : -refusal->error);
    return true;
  }
  if (!observed || static_cast<uint32_t>(data.args[1]) != RDMA_VERBS_IOCTL) return false;
  if (!stuck) root.fixed_recorder.Refuse(call, DirectCall(), {"ioctl", {{"fd", call.fd}}});
  call.ContinueUnless(0);
  return true;
}

void Dispatch(const std::shared_ptr<Member>& root, const std::shared_ptr<const Listener>& listener,
              const seccomp_notif& received, bool stuck) {
  const auto& [fd, word, operand, selector_word, session_id, sequence] = received.data.args;
  const auto request = static_cast<uint32_t>(word);
  const Selector selector = Selector::Unpack(selector_word);
  Call call = {.listener = listener,
               .notification = {static_cast<pid_t>(received.pid), received.id},
               .fd = static_cast<int>(fd),
               .operand = operand,
               .session = nullptr,
               .slot = selector.slot,
               .member = root};
  if (AnswerIfNeverAllowed(*root, call, received.data, stuck)) return;
  const uint64_t labels = root->resources.labels.changes();
  Member* found = root.get();
  if (root->has_had_launches) {
    const std::shared_ptr<Member> launch =
        root->resources.launches.MemberOf(call.notification.thread, root);
    if (!launch) return call.Reply(-EACCES);
    call.member = launch;
    found = launch.get();
  }
  Member& member = *found;
  member.resources.ledger.EndEarlierCalls(call.notification);
  if (received.data.nr != SYS_ioctl)
    return DispatchOther(member.Current(), call, received.data, stuck);

  const bool from_shim = Selector::IsOne(selector_word);
  if (from_shim && selector.version != protocol::kVersion) {
    // Its launcher would take any other answer to mean that its policy is in force.
    const bool other_policy =
        selector.op == Op::kHello && operand != 0 && !member.Current()->config.files.Obeys(operand);
    return call.Reply(other_policy ? -EXDEV : -protocol::kVersionMismatch);
  }
  // A real ioctl on an fd that is not open is no command. libcuda makes one as it exits.
  if (!from_shim && request != protocol::kCallRequest && !stuck && call.IsClosed(call.fd)) {
    return call.Reply(-EBADF);
  }
  const bool well_formed = from_shim && selector.slot < protocol::kSlots;
  const bool verbs_ioctl = request == RDMA_VERBS_IOCTL;
  if (!verbs_ioctl && request != protocol::kCallRequest) {
    if (well_formed && (selector.op == Op::kGpu || selector.op == Op::kGpuSealed))
      call.session = member.resources.sessions.Find(session_id);
    const bool sealed = call.session != nullptr && selector.op == Op::kGpuSealed;
    return DispatchGpu(*member.Enter(), call, request, sealed, stuck);
  }
  if (well_formed && !verbs_ioctl && selector.op == Op::kNarrow) {
    return stuck ? call.Reply(RefuseAsStuck(*member.Current(), call)) : Narrow(call, root);
  }
  const std::span<const Handler> handlers =
      root->start->scope.observed ? kObservedHandlers : std::span<const Handler>(kHandlers);
  const auto handler = std::ranges::find(handlers, selector.op, &Handler::op);
  if (!well_formed || handler == handlers.end() || verbs_ioctl != (selector.op == Op::kSealed)) {
    return call.Reply(
        member.Current()->recorder.Refuse(call, DirectCall(), {"ioctl", {{"fd", call.fd}}}));
  }
  if (handler->session == SessionUse::kRequired)
    call.session = member.resources.sessions.Find(session_id);
  // A change of policy does not wait for these, which give no device, and may block on a file or on
  // a helper that is frozen with its caller's cgroup.
  const bool may_block =
      handler->op == Op::kOpenFile || handler->op == Op::kFinish || handler->op == Op::kGpuCopy;
  DispatchOp(member, may_block ? *member.Current() : *member.Enter(), *handler, call, sequence,
             stuck);
  if (MayBePosted(handler->op) && call.session && !stuck && !root->start->scope.observed)
    PollIfWorthwhile(call, [&] { return ServerAfter(call, member, labels); });
}

}  // namespace

bool Serve(const std::shared_ptr<Member>& member, const std::shared_ptr<const Listener>& listener,
           std::function<void()> hung_up) {
  const auto workers = std::make_shared<Workers>(
      listener, [member, listener](const seccomp_notif& call, bool stuck) {
        Dispatch(member, listener, call, stuck);
      });
  const auto end = [workers, member, hung_up = std::move(hung_up)] {
    --member->listeners;
    hung_up();
    workers->Stop();
  };
  if (!workers->Start()) {
    workers->Stop();
    return false;
  }
  ++member->listeners;
  return member->resources.loop.Once(listener->fd(), 0, end) != 0;
}

}  // namespace rdmashim::broker
