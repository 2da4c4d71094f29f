#include "broker/admin/leftovers.h"

#include "absl/strings/str_cat.h"
#include "grant/other_nodes.h"
#include "host/port.h"
#include "policy/types.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using policy::Need;
using Step = ChangePlan::Step;

void AddUntilRestart(Leftovers& leftovers, const auto&... pieces) {
  leftovers.insert(absl::StrCat(pieces..., "; start the job again to be rid of that"));
}

// A member that never had it does not count: another may have been given it.
template <typename Predicate>
bool Loses(const Step& step, Predicate refuses) {
  return refuses(step.after->config) &&
         !(refuses(*step.member->start) && refuses(step.before->config));
}

bool AnyLoses(const Resources& resources, const ChangePlan& plan, const Need& need) {
  const auto refuses = [&](const Config& config) { return config.layers().Refuses(need); };
  return resources.given.Has(need) && std::ranges::any_of(plan.steps(), [&](const auto& item) {
           return Loses(item.second, refuses);
         });
}

void AddRegions(Resources& resources, const ChangePlan& plan, Leftovers& leftovers) {
  const auto has_no_region = [](const LiveContext& context) {
    const verbs::Vendor* vendor = context.fd ? Uverbs::FindVendor(context.fd->get()) : nullptr;
    return vendor != nullptr && Uverbs{context.fd->get(), vendor->driver}.List(UVERBS_OBJECT_MR) ==
                                    std::vector<uint32_t>();
  };
  // The ledger is asked before the kernel's lists, or a region could be made between the two.
  if (!resources.ledger.MayBeRegistering() &&
      std::ranges::all_of(resources.ledger.AllContexts(), has_no_region) &&
      !resources.given.Has({.key = Key::kDevx, .value = policy::kDevxVetted}))
    return;
  for (const policy::Word& right : policy::kRemoteRights) {
    if (!AnyLoses(resources, plan, {.key = Key::kRemoteAccess, .value = right.value})) continue;
    AddUntilRestart(leftovers, "regions that were registered with the remote right \"",
                    right.name.c_str(), "\" keep it");
  }
  if (AnyLoses(resources, plan, {.key = Key::kDmabuf})) {
    AddUntilRestart(leftovers, "GPU memory that was registered stays so");
  }
}

void AddOpenDevices(Resources& resources, const ChangePlan& plan, Leftovers& leftovers) {
  for (const std::shared_ptr<Session>& session : resources.sessions.All()) {
    const grant::RdmaGrant& grant = plan.StepOf(session->owner()->member).after->config.grant.rdma;
    for (const DeviceFile& file : session->Files()) {
      if (!file.verbs || !grant.Judge(file.verbs->device()).hidden) continue;
      AddUntilRestart(leftovers, "pid ", session->process(), " keeps ", file.verbs->device().name,
                      " open, though it can connect nothing on it");
    }
  }
}

void AddGpus(const Given& given, const Step& step, Leftovers& leftovers) {
  const Config& start = *step.member->start;
  if (!start.grant.gpus.reachable()) return;
  for (size_t i = 0; i < start.grant.gpus.gpus().size(); ++i) {
    const grant::GrantedGpu& gpu = start.grant.gpus.gpus()[i];
    if (given.Has(gpu.AsNeed()) &&
        Loses(step, [i](const Config& config) { return config.grant.gpus.gpus()[i].hidden; })) {
      AddUntilRestart(leftovers, "GPU ", gpu.index,
                      " has been opened, and its memory and channels stay usable");
    }
  }
  // The filter and the guarded nodes were chosen by these.
  const Config& after = step.after->config;
  for (const policy::KeyRow& row : policy::kKeys) {
    const Key key = row.key;
    if (row.settled != policy::Settled::kGpuFilter) continue;
    const uint64_t had = start.layers().enforced()[key].number & nvidia::kAny;
    if ((had & ~after.layers().enforced()[key].number) == 0) continue;
    AddUntilRestart(leftovers, policy::NameOf(key), " holds in full only from a start");
  }
  if (!after.grant.gpus.CheckDriver().ok()) {
    AddUntilRestart(leftovers, "it has used a driver that `accept` no longer lists");
  }
}

void AddAccepted(const Step& step, Leftovers& leftovers) {
  const Config& start = *step.root->start;
  const auto dropped = [&](uint32_t guarantee) {
    return start.layers().settings().Accepts(guarantee) &&
           !step.after->config.layers().settings().Accepts(guarantee);
  };
  if (dropped(policy::kNetlinkView)) {
    AddUntilRestart(leftovers, "it began with \"netlink_view\" accepted, and keeps io_uring");
  }
  for (const grant::OtherNode& other : grant::OtherNodes()) {
    if (!other.IsOnlyForDisplay() && start.LookUpNode(other.node.number) == -ENODEV &&
        step.after->config.layers().Refuses({.key = other.key})) {
      AddUntilRestart(leftovers, policy::NameOf(other.key), " holds only from a start");
    }
  }
  if (dropped(policy::kHiddenNodes) && !start.landlock && !start.scope.deployment.imposed) {
    AddUntilRestart(leftovers, "it began without Landlock, and can open the nodes itself");
  }
}

// Whether an enforced rule under this key is, or has been, another than at the start.
bool HasChanged(Resources& resources, const ChangePlan& plan, Key key) {
  return std::ranges::any_of(plan.steps(), [&](const auto& item) {
    const auto bounds = [key](const policy::Layer& layer) {
      return ChangePlan::Bounds(layer, key);
    };
    return std::ranges::any_of(item.second.after->config.layers().all(), bounds) &&
           (item.second.Changes(key) || resources.given.changed_keys[static_cast<size_t>(key)]);
  });
}

void AddEarlierPaths(Resources& resources, const ChangePlan& plan, Leftovers& leftovers) {
  const uint64_t unconnected = resources.given.Under(Key::kQpTypes) & policy::kUnconnectedTypes;
  const bool still_allowed =
      unconnected != 0 && std::ranges::any_of(plan.steps(), [&](const auto& item) {
        return !item.second.after->config.layers().Refuses(
            {.key = Key::kQpTypes, .value = unconnected});
      });
  if (still_allowed && std::ranges::any_of(policy::kKeys, [&](const policy::KeyRow& row) {
        return row.syntax.path_rule && row.IsRule() && HasChanged(resources, plan, row.key);
      })) {
    leftovers.insert(
        "it has made UD or other unconnected QPs, whose address handles still work; leave their "
        "type out of rdma.qp_types");
  }
  if (HasChanged(resources, plan, Key::kTrafficClasses) &&
      std::ranges::any_of(resources.cm_ids.connected.All(),
                          [](const auto& item) { return item.second.iwarp; })) {
    leftovers.insert("its iWARP connections keep their traffic classes; cut them by their peers");
  }
}

}  // namespace

void AddUnseenTraffic(Resources& resources, const ChangePlan& plan, Leftovers& leftovers) {
  for (const auto& [need, what] :
       {std::pair(Need{.key = Key::kDevx, .value = policy::kDevxUnvetted},
                  "objects that DEVX made unvetted"),
        {Need{.key = Key::kFlowSteering}, "flow steering rules"}}) {
    if (AnyLoses(resources, plan, need)) AddUntilRestart(leftovers, what, " go on working");
  }
  const auto refuses_dc = [](const auto& item) {
    const policy::Layers& layers = item.second.after->config.layers();
    return layers.enforced()[Key::kDevx].number == 0 ||
           layers.Refuses({.key = Key::kQpTypes, .value = policy::kDriverType});
  };
  if (resources.given.made_dct &&
      (std::ranges::any_of(plan.steps(), refuses_dc) || HasChanged(resources, plan, Key::kPkeys))) {
    AddUntilRestart(leftovers, "DC targets that were made with DEVX go on receiving");
  }
  if (resources.given.opened_qp) {
    AddUntilRestart(leftovers,
                    "XRC target QPs that were opened by their numbers may go on receiving");
  }
}

void AddUnmatchedPeers(const ChangePlan& plan, const policy::Value& peers, Leftovers& leftovers) {
  if (peers.addresses.empty() || !peers.numbers.empty()) return;
  for (const auto& [id, step] : plan.steps()) {
    for (const grant::GrantedDevice& device : step.after->config.grant.rdma.Present()) {
      if (device.hidden ||
          std::ranges::none_of(host::Port::AllOf(device), &host::Port::IsInfiniBand)) {
        continue;
      }
      leftovers.insert(absl::StrCat(device.name,
                                    " is on InfiniBand, where packets go by LID; "
                                    "name the peer as lid:N or host:NAME too"));
    }
  }
}

void AddGrants(Resources& resources, const ChangePlan& plan, Leftovers& leftovers) {
  AddEarlierPaths(resources, plan, leftovers);
  AddRegions(resources, plan, leftovers);
  AddOpenDevices(resources, plan, leftovers);
  for (uint64_t channel = 0; channel < 64; ++channel) {
    if (!AnyLoses(resources, plan, {.key = Key::kImexChannels, .value = channel})) continue;
    AddUntilRestart(leftovers, "an IMEX channel that is now refused has been opened");
  }
  for (const auto& [id, step] : plan.steps()) {
    AddGpus(resources.given, step, leftovers);
    AddAccepted(step, leftovers);
  }
}

}  // namespace rdmashim::broker
