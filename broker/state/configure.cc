#include "broker/state/configure.h"

#include <sys/statvfs.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/status_macros.h"
#include "confine/automounts.h"
#include "confine/filter.h"
#include "confine/requirements.h"
#include "grant/other_nodes.h"
#include "host/nodes.h"
#include "policy/cut.h"
#include "policy/words.h"
#include "protocol/window.h"
#include "sysfs_overlay/view.h"
#include "tenancy/addresses.h"
#include "tenancy/gid_choice.h"

namespace rdmashim::broker {
namespace {

// Only root could write there, so no other sandbox pays for these rules.
std::vector<std::string> ReadOnlyFolders(const grant::GpuGrant& gpus) {
  struct statvfs mount {};
  const bool root = getuid() == 0 || geteuid() == 0 || EffectiveCapabilities() != 0;
  if (!root || statvfs("/sys", &mount) != 0 || (mount.f_flag & ST_RDONLY) != 0) return {};
  std::vector<std::string> folders = host::RdmaFolders();
  for (const grant::GrantedGpu& gpu : gpus.gpus()) {
    if (!gpu.function.empty()) folders.push_back(gpu.function);
  }
  return folders;
}

// The view is made once, so it has the GIDs that other containers get later. No command does.
void HideForeignGids(const policy::Policy& enforced, sysfs::Selection& selection) {
  tenancy::Addresses addresses;
  std::vector<policy::RangeSet<verbs::Gid>::Range> foreign;
  for (const auto& [address, local] : std::map(addresses.OfPorts(tenancy::Addresses::kRecent))) {
    if (address.lid == 0 && addresses.IsForeign(address.gid, std::nullopt))
      foreign.emplace_back(address.gid, address.gid);
  }
  if (foreign.empty()) return;
  policy::RangeSet<verbs::Gid> shown =
      policy::AllBut(policy::RangeSet<verbs::Gid>(std::move(foreign)));
  if (selection.gids) shown.Intersect(enforced[policy::Key::kSources].addresses);
  selection.gids.emplace();
  for (const auto& [first, last] : shown.ranges()) selection.gids->push_back({first, last});
}

// A prefix is often meant for only some of a host's ports.
void WarnOfGidChoices(Config& config) {
  const policy::Policy& enforced = config.layers().enforced();
  if (!enforced.Restricts(policy::Key::kSetGid)) return;
  const auto choices =
      tenancy::ChooseGids(enforced, config.grant.rdma.ShownDevices(), config.has_own_sources());
  const bool has_any =
      std::ranges::any_of(choices, [](const tenancy::PortChoice& one) { return one.chosen.ok(); });
  for (const auto& [device, port, chosen] : choices) {
    if (chosen.ok() || (has_any && absl::IsNotFound(chosen.status()))) continue;
    config.warnings.push_back(
        absl::StrCat(chosen.status().message(), "; ", tenancy::RemedyForChoice(chosen.status())));
  }
}

absl::Status BuildView(Config& config, const Config& start) {
  if (config.scope.observed) {
    ASSIGN_OR_RETURN(SharedMemory empty, SharedMemory::Create("rdmashim-view", sizeof(sysfs::View),
                                                              SharedMemory::Writers::kBrokerAlone));
    config.view = std::make_shared<const SharedMemory>(std::move(empty));
    return absl::OkStatus();
  }
  sysfs::Selection selection = config.grant.Selection();
  if (config.has_own_sources()) HideForeignGids(config.layers().enforced(), selection);
  selection.is_one_rank = config.scope.is_one_rank;
  selection.spare_folders = start.spare_folders.path();
  config.hidden_functions = selection.hidden_functions;
  const sysfs::BuiltView view(selection);
  ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create("rdmashim-view", view.bytes().size(),
                                                             SharedMemory::Writers::kBrokerAlone));
  std::ranges::copy(view.bytes(), memory.bytes().begin());
  config.view = std::make_shared<const SharedMemory>(std::move(memory));
  for (const auto* list :
       {&config.grant.rdma.warnings(), &config.grant.gpus.warnings(), &view.warnings()}) {
    config.warnings.insert(config.warnings.end(), list->begin(), list->end());
  }
  WarnOfGidChoices(config);
  return absl::OkStatus();
}

absl::Status ListGuarded(Config& config) {
  ASSIGN_OR_RETURN(const std::string devices, ReadWholeFile("/proc/devices"));
  config.guarded = confine::NodePatterns(devices, host::CmNodeNumber());
  for (const unsigned number : config.grant.gpus.GuardedMajors(devices)) {
    config.guarded.push_back(confine::AllOfMajor(number));
  }
  for (const host::OtherDriver& driver : grant::ShutDrivers(config.layers())) {
    std::ranges::copy(confine::NodePatterns(devices, driver), std::back_inserter(config.guarded));
  }
  return absl::OkStatus();
}

absl::Status BuildRuleset(Config& config) {
  const int abi = confine::LandlockAbi();
  if (abi == 0) {
    const bool does_without = config.layers().settings().Accepts(policy::kHiddenNodes);
    return does_without ? absl::OkStatus() : confine::CheckLandlock();
  }
  ASSIGN_OR_RETURN(const std::string mounts, ReadWholeFile("/proc/self/mountinfo"));
  const std::vector<std::string> hidden =
      host::NodePaths(mounts, config.layers().Refuses({.key = policy::Key::kDri}));
  config.automounts = confine::HoldAutomounts(host::ParseMounts(mounts), hidden);
  for (const std::string& point : config.automounts.unanswered) {
    config.warnings.push_back(
        "the automount " + point +
        " does not answer, so no program there can be run in this sandbox; check its server");
  }
  ASSIGN_OR_RETURN(config.landlock,
                   confine::LandlockRuleset::Build(abi, hidden, config.guarded,
                                                   ReadOnlyFolders(config.grant.gpus),
                                                   config.automounts.unanswered));
  config.spare_folders = confine::SpareFolders::Make();
  absl::Status status;
  for (const std::string& path : config.spare_folders.Paths())
    status.Update(config.landlock->AllowFolder(path));
  return status;
}

Config ConfigOf(grant::Grant grant, policy::PolicyFiles files, const Scope& scope) {
  policy::RequestRules rules = grant.layers.enforced().ToRequestRules();
  rules.reserved_begin = protocol::kWindowBase;
  rules.reserved_end = protocol::kWindowEnd;
  files.began_enforced = !scope.observed;
  return {std::move(grant), rules, std::move(files), scope};
}

}  // namespace

absl::StatusOr<Config> Survey(policy::PolicyFiles files, Scope scope) {
  scope.observed = !files.began_enforced && files.layers.observes();
  grant::Grant grant(files.layers, scope.narrowing, host::ListGpus());
  Config config = ConfigOf(std::move(grant), std::move(files), scope);
  config.first_netlink_fd = confine::FirstNetlinkFd();
  RETURN_IF_ERROR(ListGuarded(config));
  return config;
}

absl::StatusOr<Config> Configure(policy::PolicyFiles files, const Scope& scope) {
  const absl::Status host = confine::CheckHost();
  absl::StatusOr<Config> surveyed = Survey(std::move(files), scope);
  if (!surveyed.ok()) RETURN_IF_ERROR(host);  // which knows why /proc lacks a file
  ASSIGN_OR_RETURN(Config config, std::move(surveyed));
  const bool observed = config.scope.observed;
  for (const absl::Status& status : {host, config.grant.gpus.CheckDriver()}) {
    if (!observed) RETURN_IF_ERROR(status);
    if (!status.ok()) config.objections.emplace_back(status.message());
  }
  if (!scope.deployment.imposed && !observed) RETURN_IF_ERROR(BuildRuleset(config));
  RETURN_IF_ERROR(BuildView(config, config));
  return config;
}

absl::StatusOr<Config> Reconfigure(const Config& start, policy::PolicyFiles files,
                                   const Config* view) {
  if (start.scope.observed) files.layers = files.layers.Observing();
  grant::Grant grant(files.layers, start.scope.narrowing, start.grant);
  Config config = ConfigOf(std::move(grant), std::move(files), start.scope);
  config.guarded = start.guarded;
  config.first_netlink_fd = start.first_netlink_fd;
  if (view == nullptr) {
    RETURN_IF_ERROR(BuildView(config, start));
  } else {
    config.view = view->view;
    config.hidden_functions = view->hidden_functions;
  }
  return config;
}

confine::FilterOptions FilterFor(const Config& config, int landlock_abi) {
  confine::FilterOptions options = {
      .refuse_ioctl_only_opens = landlock_abi != 0 && landlock_abi < confine::kLandlockAbiWithIoctl,
      .refuse_io_uring = !config.layers().settings().Accepts(policy::kNetlinkView),
      .first_netlink_fd = config.first_netlink_fd,
      .observes = config.scope.observed,
      .is_labelled = !config.scope.deployment.imposed};
  // A member without GPUs could be sent another's fd.
  const grant::GpuGrant& gpus = config.grant.gpus;
  if (gpus.reachable() || (config.scope.deployment.shared && !gpus.gpus().empty())) {
    options.gpu_requests = nvidia::TrappedRequests(
        config.collects_all_needs() || !gpus.reachable()
            ? 0
            : config.layers().combined()[policy::Key::kGpuCapabilities].number,
        config.grant.gpus.driver());
    if (!host::IsKnownDriver(gpus.driver_version()) ||
        gpus.driver() > nvidia::kNewestCheckedDriver) {
      std::ranges::copy(nvidia::kTrappedAtAnySize, std::back_inserter(options.gpu_requests));
    }
  }
  return options;
}

absl::StatusOr<protocol::Confinement> ConfinementFor(const Config& config) {
  const int abi = config.landlock ? confine::LandlockAbi() : 0;
  return confine::MakeConfinement(config.guarded, FilterFor(config, abi), abi != 0);
}

absl::StatusOr<protocol::Confinement> ConfinementWithoutBroker() {
  policy::Policy nothing;
  nothing[policy::Key::kGpuDevices] = {};
  ASSIGN_OR_RETURN(const Config config, Survey({policy::Layers(nothing)}, {kSlurmJob}));
  return ConfinementFor(config);
}

}  // namespace rdmashim::broker
