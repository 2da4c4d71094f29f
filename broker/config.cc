#include "broker/config.h"

#include <sys/mman.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "policy/names.h"
#include "protocol/call.h"
#include "protocol/window.h"
#include "base/capabilities.h"
#include "sandbox/filter.h"
#include "host/nodes.h"

namespace rdmashim::broker {
namespace {

// Only root could write there, so no other sandbox pays for these rules.
std::vector<std::string> ReadOnlyFolders(const GpuGrant& gpus) {
  struct statvfs mount {};
  const bool root = getuid() == 0 || geteuid() == 0 || sandbox::EffectiveCapabilities() != 0;
  if (!root || statvfs("/sys", &mount) != 0 || (mount.f_flag & ST_RDONLY) != 0) return {};
  std::vector<std::string> folders = sysfs::RdmaFolders();
  for (const GrantedGpu& gpu : gpus.gpus()) {
    if (!gpu.function.empty()) folders.push_back(gpu.function);
  }
  return folders;
}

absl::Status BuildView(Config& config, const Options& options) {
  sysfs::Selection selection = SelectionOf(config.policy, config.grant, config.gpus);
  selection.is_one_rank = options.is_one_rank;
  config.hidden_functions = selection.hidden_functions;
  const sysfs::BuiltView view(selection);
  absl::StatusOr<SharedMemory> memory = SharedMemory::Create("rdmashim-view", view.bytes().size(),
                                                             SharedMemory::Writers::kBrokerAlone);
  if (!memory.ok()) return memory.status();
  std::ranges::copy(view.bytes(), memory->bytes().begin());
  config.view = *std::move(memory);
  for (const auto* list : {&config.grant.warnings(), &config.gpus.warnings(), &view.warnings()}) {
    config.warnings.insert(config.warnings.end(), list->begin(), list->end());
  }
  return absl::OkStatus();
}

absl::Status BuildFence(Config& config) {
  const absl::StatusOr<std::string> devices = sandbox::ReadProcFile("/proc/devices");
  if (!devices.ok()) return devices.status();
  config.guarded = sandbox::NodePatterns(*devices, sysfs::CmNodeNumber());

  std::ranges::copy(config.gpus.Guarded(config.policy, *devices),
                    std::back_inserter(config.guarded));

  if (config.nodes) return absl::OkStatus();

  const int abi = sandbox::LandlockAbi();
  if (abi == 0) {
    if ((config.policy.accepted & policy::kHiddenNodes) != 0) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "Landlock is not available, so a program could open the device nodes itself; add landlock "
        "to the kernel's lsm= list, or do without it with accept = [\"hidden_nodes\"] in the "
        "policy");
  }
  const absl::StatusOr<std::string> mounts = sandbox::ReadProcFile("/proc/self/mountinfo");
  if (!mounts.ok()) return mounts.status();
  absl::StatusOr<sandbox::Fence> fence = sandbox::Fence::Build(
      abi, sandbox::NodePaths(*mounts), config.guarded, ReadOnlyFolders(config.gpus));
  if (!fence.ok()) return fence.status();
  config.fence = *std::move(fence);
  return absl::OkStatus();
}

std::optional<std::vector<dev_t>> NodeNumbers(const Options& options) {
  if (!options.nodes) return std::nullopt;
  std::vector<dev_t> numbers;
  for (const sandbox::HostNode& node : *options.nodes) numbers.push_back(node.number);
  return numbers;
}

}  // namespace

absl::Status CheckHost() {
  std::error_code error;
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) {
    return absl::FailedPreconditionError(
        "/proc does not show this PID namespace, so callers cannot be checked; mount a fresh "
        "/proc");
  }
  // The newest call that rdmashim cannot do without; SECCOMP_ADDFD_FLAG_SEND came with it.
  if (madvise(nullptr, 0, MADV_POPULATE_READ) != 0) {
    return absl::FailedPreconditionError("this kernel is too old; rdmashim needs Linux 5.14");
  }
  // With 0, a heap could begin at address 0, and the brk(0) that the filter allows would unmap it.
  uint64_t lowest = 0;
  if (!absl::SimpleAtoi(sysfs::ReadAttribute("/proc/sys/vm/mmap_min_addr"), &lowest) ||
      lowest == 0 || lowest > protocol::kWindowBase) {
    return absl::FailedPreconditionError(
        "vm.mmap_min_addr is unreadable, 0 or above 65536, so the sealed window cannot be kept; "
        "run `sysctl vm.mmap_min_addr=65536`");
  }
  return absl::OkStatus();
}

Grant GrantOf(const policy::Policy& policy, const Options& options, const std::string& root) {
  std::vector<Grant::Patterns> lists;
  if (policy.devices) lists.push_back(*policy.devices);
  if (policy.ceiling && policy.ceiling->devices) lists.push_back(*policy.ceiling->devices);
  if (!options.devices.empty()) lists.push_back(options.devices);
  return Grant(lists, root, NodeNumbers(options));
}

void SettleDmabuf(policy::Policy& policy, const Grant& grant) {
  if (policy.gpu.names_dmabuf) return;
  policy.rules.dmabuf = std::ranges::any_of(grant.initial(), &GrantedDevice::granted);
}

sysfs::Selection SelectionOf(const policy::Policy& policy, const Grant& grant, const GpuGrant& gpus,
                             const std::string& root) {
  sysfs::Selection selection = {.root = root, .node_names = {"umad0", "issm0", "ucm0"}};
  // udev's other names for the nodes.
  for (const char* folder : {"/by-ibdev", "/by-path"}) {
    for (const std::string& name : sysfs::ListFolder(absl::StrCat(sandbox::kNodeFolder, folder))) {
      selection.node_names.push_back(name);
    }
  }
  gpus.Narrow(policy, selection);
  if (!policy.enforce) return selection;
  if (grant.restricted()) {
    selection.node_names.insert(selection.node_names.end(), {"uverbs0", "rdma_cm"});
    selection.devices.emplace();
    for (const GrantedDevice& device : grant.initial()) {
      if (device.granted) selection.devices->push_back(device.name);
    }
  }
  if (policy.Has(policy::Rule::kSources)) {
    selection.gids.emplace();
    for (const auto& [first, last] : policy.listed.at(policy::Rule::kSources).addresses.ranges()) {
      selection.gids->push_back({first, last});
    }
  }
  return selection;
}

absl::StatusOr<Config> Configure(PolicyFile file, const Options& options) {
  if (absl::Status status = CheckHost(); !status.ok()) return status;
  Grant grant = GrantOf(file.policy, options);
  SettleDmabuf(file.policy, grant);

  GpuGrant gpus(file.policy, options.gpus, sysfs::ListGpus(), "/sys", NodeNumbers(options));
  if (absl::Status status = gpus.CheckDriver(file.policy); !status.ok()) return status;
  Config config = {.policy = std::move(file.policy),
                   .policy_path = std::move(file.path),
                   .policy_hash = std::move(file.hash),
                   .fingerprints = std::move(file.fingerprints),
                   .learning = !options.learn.empty(),
                   .grant = std::move(grant),
                   .gpus = std::move(gpus),
                   .nodes = options.nodes};
  if (absl::Status status = BuildFence(config); !status.ok()) return status;
  if (absl::Status status = BuildView(config, options); !status.ok()) return status;
  return config;
}

sandbox::FilterOptions FilterFor(const Config& config, int landlock_abi) {
  sandbox::FilterOptions options = {
      .refuse_ioctl_only_opens = landlock_abi != 0 && landlock_abi < sandbox::kLandlockAbiWithIoctl,
      .refuse_io_uring = (config.policy.accepted & policy::kNetlinkView) == 0};
  if (config.gpus.reachable()) {
    options.gpu_requests = dmabuf::TrappedRequests(
        config.sees_all() ? 0 : config.policy.gpu.capabilities, config.gpus.driver());
    if (!IsKnownDriver(config.gpus.driver_version())) {
      std::ranges::copy(dmabuf::kTrappedAtAnySize, std::back_inserter(options.gpu_requests));
    }
  }
  return options;
}

absl::StatusOr<protocol::Offer> MakeOffer(std::span<const protocol::NodePattern> guarded,
                                          const sandbox::FilterOptions& options, bool landlock) {
  const absl::StatusOr<std::vector<sock_filter>> filter = sandbox::CompileFilter(options);
  if (!filter.ok()) return filter.status();

  protocol::Offer offer{};
  if (filter->size() > offer.filter.size() || guarded.size() > offer.guarded.size()) {
    return absl::InternalError("the filter or the list of nodes does not fit the handshake");
  }
  offer.version = protocol::kVersion;
  offer.instructions = static_cast<uint16_t>(filter->size());
  offer.patterns = static_cast<uint16_t>(guarded.size());
  offer.landlock = landlock;
  std::ranges::copy(*filter, offer.filter.begin());
  std::ranges::copy(guarded, offer.guarded.begin());
  return offer;
}

}  // namespace rdmashim::broker
