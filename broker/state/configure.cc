#include "broker/state/configure.h"

#include <sys/statvfs.h>

#include <algorithm>

#include "base/capabilities.h"
#include "confine/automounts.h"
#include "confine/filter.h"
#include "confine/requirements.h"
#include "grant/other_nodes.h"
#include "host/nodes.h"
#include "policy/words.h"
#include "protocol/window.h"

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

absl::Status BuildView(Config& config, const Config& start) {
  sysfs::Selection selection = config.grant.Selection();
  selection.is_one_rank = config.is_one_rank;
  selection.spare_folders = start.spare_folders.path();
  config.hidden_functions = selection.hidden_functions;
  const sysfs::BuiltView view(selection);
  absl::StatusOr<SharedMemory> memory = SharedMemory::Create("rdmashim-view", view.bytes().size(),
                                                             SharedMemory::Writers::kBrokerAlone);
  if (!memory.ok()) return memory.status();
  std::ranges::copy(view.bytes(), memory->bytes().begin());
  config.view = *std::move(memory);
  for (const auto* list :
       {&config.grant.rdma.warnings(), &config.grant.gpus.warnings(), &view.warnings()}) {
    config.warnings.insert(config.warnings.end(), list->begin(), list->end());
  }
  return absl::OkStatus();
}

absl::Status ListGuarded(Config& config) {
  const absl::StatusOr<std::string> devices = ReadWholeFile("/proc/devices");
  if (!devices.ok()) return devices.status();
  config.guarded = confine::NodePatterns(*devices, host::CmNodeNumber());
  for (const unsigned number : config.grant.gpus.GuardedMajors(*devices)) {
    config.guarded.push_back(confine::AllOfMajor(number));
  }
  for (const host::OtherDriver& driver : grant::ShutDrivers(config.layers())) {
    std::ranges::copy(confine::NodePatterns(*devices, driver), std::back_inserter(config.guarded));
  }
  return absl::OkStatus();
}

absl::Status BuildRuleset(Config& config) {
  // A container's device cgroup keeps it from the nodes.
  if (config.grant.nodes) return absl::OkStatus();

  const int abi = confine::LandlockAbi();
  if (abi == 0) {
    if (config.layers().settings().Accepts(policy::kHiddenNodes)) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "Landlock is not available, so a program could open the device nodes itself; add landlock "
        "to the kernel's lsm= list, or do without it with accept = [\"hidden_nodes\"] in the "
        "policy");
  }
  const absl::StatusOr<std::string> mounts = ReadWholeFile("/proc/self/mountinfo");
  if (!mounts.ok()) return mounts.status();
  const std::vector<std::string> hidden =
      host::NodePaths(*mounts, config.layers().Refuses({.key = policy::Key::kDri}));
  config.automounts = confine::HoldAutomounts(host::ParseMounts(*mounts), hidden);
  for (const std::string& point : config.automounts.unanswered) {
    config.warnings.push_back(
        "the automount " + point +
        " does not answer, so no program there can be run in this sandbox; check its server");
  }
  absl::StatusOr<confine::LandlockRuleset> landlock = confine::LandlockRuleset::Build(
      abi, hidden, config.guarded, ReadOnlyFolders(config.grant.gpus),
      config.automounts.unanswered);
  if (!landlock.ok()) return landlock.status();
  config.landlock = *std::move(landlock);
  config.spare_folders = confine::SpareFolders::Make();
  absl::Status status;
  for (const std::string& path : config.spare_folders.Paths())
    status.Update(config.landlock->AllowFolder(path));
  return status;
}

policy::RequestRules RulesFor(const policy::Layers& layers) {
  policy::RequestRules rules = layers.enforced().ToRequestRules();
  rules.reserved_begin = protocol::kWindowBase;
  rules.reserved_end = protocol::kWindowEnd;
  return rules;
}

}  // namespace

absl::StatusOr<Config> Configure(policy::PolicyFiles files, const Options& options) {
  if (absl::Status status = confine::CheckHost(); !status.ok()) return status;
  grant::Grant grant(files.layers, options.narrowing, host::ListGpus());
  if (absl::Status status = grant.gpus.CheckDriver(); !status.ok()) return status;
  const policy::RequestRules rules = RulesFor(grant.layers);
  Config config = {.grant = std::move(grant),
                   .rules = rules,
                   .files = std::move(files),
                   .narrowing = options.narrowing,
                   .learning = !options.learn.empty(),
                   .shared = options.shared,
                   .is_one_rank = options.is_one_rank};
  if (absl::Status status = ListGuarded(config); !status.ok()) return status;
  if (absl::Status status = BuildRuleset(config); !status.ok()) return status;
  if (absl::Status status = BuildView(config, config); !status.ok()) return status;
  return config;
}

absl::StatusOr<Config> Reconfigure(const Config& start, policy::PolicyFiles files) {
  grant::Grant grant(files.layers, start.narrowing, start.grant);
  const policy::RequestRules rules = RulesFor(grant.layers);
  Config config = {.grant = std::move(grant),
                   .rules = rules,
                   .files = std::move(files),
                   .narrowing = start.narrowing,
                   .learning = start.learning,
                   .shared = start.shared,
                   .is_one_rank = start.is_one_rank,
                   .guarded = start.guarded,
                   .first_netlink_fd = start.first_netlink_fd};
  if (absl::Status status = BuildView(config, start); !status.ok()) return status;
  return config;
}

confine::FilterOptions FilterFor(const Config& config, int landlock_abi) {
  confine::FilterOptions options = {
      .refuse_ioctl_only_opens = landlock_abi != 0 && landlock_abi < confine::kLandlockAbiWithIoctl,
      .refuse_io_uring = !config.layers().settings().Accepts(policy::kNetlinkView),
      .first_netlink_fd = config.first_netlink_fd};
  // A member without GPUs could be sent another's fd.
  const grant::GpuGrant& gpus = config.grant.gpus;
  if (gpus.reachable() || (config.shared && !gpus.gpus().empty())) {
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
  return confine::MakeConfinement(config.guarded, FilterFor(config, 0), false);
}

absl::StatusOr<protocol::Confinement> ConfinementFor(const policy::Layers& layers) {
  Config config = {
      .grant = grant::Grant(layers, {}, host::ListGpus()), .rules = {}, .shared = true};
  if (absl::Status status = ListGuarded(config); !status.ok()) return status;
  return ConfinementFor(config);
}

absl::StatusOr<protocol::Confinement> ConfinementWithoutBroker() {
  policy::Policy nothing;
  nothing[policy::Key::kGpuDevices] = {};
  return ConfinementFor(policy::Layers(nothing));
}

}  // namespace rdmashim::broker
