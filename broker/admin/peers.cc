#include "broker/admin/peers.h"

#include "absl/strings/str_cat.h"
#include "broker/admin/notice.h"
#include "broker/admin/sweep.h"
#include "broker/rdma/path_needs.h"

namespace rdmashim::broker {
namespace {

using FarEndTest = absl::FunctionRef<bool(const FarEnd&)>;

bool HasFarEnd(const Qp& qp, FarEndTest test) {
  return qp.IsLive() && qp.far_ends && std::ranges::any_of(*qp.far_ends, test);
}

// Ends each live QP that has such a far end, unless `spares` it.
absl::Status EndQps(Sandbox& sandbox, FarEndTest test, absl::FunctionRef<bool(const Qp&)> spares) {
  absl::Status status;
  std::unique_ptr<ContextFiles> files;
  for (const std::shared_ptr<QpTable>& table : sandbox.resources().qps.All()) {
    for (const uint32_t handle : table->Where([&](const Qp& qp) { return HasFarEnd(qp, test); })) {
      if (!files) files = sandbox.FindContextFiles();
      const KeyedLock same_qp(table->handles(), handle);
      const std::optional<Qp> qp = table->Find(handle);
      if (!qp || !HasFarEnd(*qp, test) || spares(*qp)) continue;
      constexpr int kPatience = 200;  // for a context that is being taken down
      if (EndQp(*table, files->Of(table->channel()), handle, *qp) != 0 &&
          !HasGone(table->channel(), kPatience)) {
        status = absl::FailedPreconditionError(
            absl::StrCat("a QP of pid ", qp->owner->identity.process, " on ", table->device().name,
                         " cannot be ended; end the job"));
      }
    }
  }
  return status;
}

std::map<uint64_t, std::shared_ptr<Generation>> GenerationsByMember(Sandbox& sandbox) {
  std::map<uint64_t, std::shared_ptr<Generation>> generations;
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    generations[member->id] = member->Current();
    for (const auto& launch : sandbox.resources().launches.In(*member))
      generations[launch->member->id] = launch->member->Current();
  }
  return generations;
}

}  // namespace

control::Announcement AnnouncementOf(Sandbox& sandbox) {
  Peers& peers = sandbox.resources().peers;
  control::Announcement announcement = peers.Announcement();
  std::set<std::pair<control::Address, std::string>> listed;
  const auto list = [&](const FarEnd& far) {
    if (!far.sandbox.empty() && listed.emplace(far.aim.peer, far.sandbox).second)
      announcement.peers.push_back({far.aim.peer, far.sandbox, far.names.value_or("")});
    return false;
  };
  for (const std::shared_ptr<QpTable>& table : sandbox.resources().qps.All())
    std::ignore = table->Where([&](const Qp& qp) { return HasFarEnd(qp, list); });
  return announcement;
}

absl::Status SetPeers(Sandbox& sandbox, const control::SetPeers& update) {
  Peers& peers = sandbox.resources().peers;
  const std::set<AgentLink::Key> changed = peers.agent().Take(update);
  if (changed.empty()) return absl::OkStatus();
  // A connect that was judged by the earlier names must be in its table first.
  peers.holds().AwaitCommands();
  const auto generations = GenerationsByMember(sandbox);
  const auto is_still_allowed = [&](const Qp& qp) {
    const auto generation = generations.find(qp.owner->member);
    if (generation == generations.end()) return false;
    const NeedsContext& context = generation->second->needs_context;
    return context.Passes(FarEndNeeds(context, qp));
  };
  return EndQps(
      sandbox,
      [&](const FarEnd& far) {
        return changed.contains({far.aim.peer, far.sandbox});
      },
      is_still_allowed);
}

absl::Status YieldHold(Sandbox& sandbox, const control::Yield& request) {
  Resources& resources = sandbox.resources();
  bool has_ended = false;
  const auto spares = [&](const Qp& /*qp*/) { return !(has_ended = true); };
  absl::Status status = resources.peers.holds().Yield(request.aim, request.successor, [&] {
    return EndQps(
        sandbox, [&](const FarEnd& far) { return far.hold && far.aim == request.aim; }, spares);
  });
  // Only once, and not while the caller waits, as a job can keep its stderr full.
  static std::atomic<bool> has_told = false;
  if (!has_ended || has_told.exchange(true)) return status;
  const std::string line =
      absl::StrCat("a connection to QP ", request.aim.peer_qp, " at ", request.aim.peer.Text(),
                   " has been cut, as that QP is now in a connection of another job on this node, "
                   "or of its kernel");
  std::ignore = StartDetached([&resources, line] { TellJob(resources.sessions, line); });
  return status;
}

bool HasQp(Sandbox& sandbox, const control::HasQp& request) {
  Resources& resources = sandbox.resources();
  for (const std::shared_ptr<Session>& session : resources.sessions.All())
    session->TakeNewQps(resources.qps);
  // The shim's word only spares the kernel a list of all QPs for each number that a stranger tries.
  const auto is_said_to_be = [&](const Qp& qp) {
    return qp.number == request.number || qp.firmware_number == request.number;
  };
  const auto has_it = [&](const auto& table) { return !table->Where(is_said_to_be).empty(); };
  return std::ranges::any_of(resources.qps.All(), has_it) &&
         resources.peers.local_qps().IsOwn({request.device_index, 1, request.number},
                                           LocalQps::Search::kAllQps);
}

}  // namespace rdmashim::broker
