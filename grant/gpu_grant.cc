#include "grant/gpu_grant.h"

#include <sys/sysmacros.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "policy/values.h"

namespace rdmashim::grant {
namespace {

using nvidia::NodeKind;
using policy::Key;
using policy::Need;

// What a program looks for to learn that it has a feature, below /sys and /proc.
struct ModuleFile {
  Key key;
  const char* path;
};
constexpr auto kModuleFiles = std::to_array<ModuleFile>({
    {Key::kPeermem, "/sys/module/nvidia_peermem"},
    {Key::kPeermem, "/sys/module/nv_peer_mem"},
    {Key::kPeermem, "/sys/kernel/mm/memory_peers"},
    {Key::kStorage, "/sys/module/nvidia_fs"},
    {Key::kStorage, "/proc/driver/nvidia-fs"},
    {Key::kGdrcopy, "/sys/module/gdrdrv"},
    {Key::kGdrcopy, "/proc/driver/gdrdrv"},
});

}  // namespace

Need GrantedGpu::AsNeed() const {
  return {.key = Key::kGpuDevices, .value = index, .device = uuid, .pci_address = pci_address};
}

GpuGrant::GpuGrant(policy::Layers layers, std::vector<host::Gpu> gpus, const std::string& root,
                   const std::optional<std::vector<dev_t>>& nodes)
    : layers_(std::move(layers)),
      root_(root),
      driver_version_(gpus.empty() ? "" : host::NvidiaDriverVersion(root)),
      ties_clients_to_files_(!gpus.empty() && host::TiesClientsToFiles(root)) {
  for (host::Gpu& found : gpus) {
    GrantedGpu& gpu = gpus_.emplace_back(GrantedGpu{std::move(found)});
    const bool listed = !nodes || (gpu.minor && std::ranges::count(*nodes, gpu.node_number()) != 0);
    gpu.refused_by = layers_.Refusing(gpu.AsNeed()) | (listed ? 0 : policy::kContainerSpec);
    gpu.hidden = layers_.AnyEnforces(gpu.refused_by);
    reachable_ |= !gpu.hidden;
  }
  for (const policy::Layer& layer : layers_.all()) {
    for (const std::string& name : layer.policy[Key::kGpuDevices].entries) {
      if (std::ranges::any_of(gpus_, [&](const GrantedGpu& gpu) {
            return policy::GpuMatches(name, gpu.AsNeed());
          })) {
        continue;
      }
      warnings_.push_back(absl::StrCat("no GPU matches \"", absl::CEscape(name),
                                       "\"; this host has ", gpus_.size(),
                                       ", which `rdmashim topo` lists"));
    }
  }
}

absl::Status GpuGrant::CheckDriver() const {
  if (reachable_ && layers_.settings().gpu_strict() && !ties_clients_to_files_) {
    return absl::FailedPreconditionError(kStrictNeedsClientCheck);
  }
  if (!reachable_ || host::IsKnownDriver(driver_version_) ||
      layers_.settings().AcceptsDriver(driver_version_)) {
    return absl::OkStatus();
  }
  const bool unreadable = driver_version_.empty();
  return absl::FailedPreconditionError(absl::StrCat(
      "the NVIDIA driver is ", unreadable ? "of an unreadable version" : driver_version_,
      ", and rdmashim knows the ioctls of ", nvidia::kOldestDriver, " to ", nvidia::kNewestDriver,
      "; upgrade rdmashim, grant no GPU with gpu.devices = [], or use the nearest tables with "
      "accept = [\"",
      unreadable ? "nvidia_driver" : driver_version_, "\"]"));
}

std::vector<unsigned> GpuGrant::GuardedMajors(const std::string& devices) const {
  std::vector<unsigned> guarded;
  const std::vector<nvidia::Major> majors = nvidia::NvidiaMajors(devices);
  for (const nvidia::Major& major : majors) {
    const std::optional<GpuNode> node = Judge(nvidia::FindNode(majors, makedev(major.number, 0)));
    if (!node || !node->passed_through() || node->hidden) {
      guarded.push_back(major.number);
    }
  }
  return guarded;
}

// MIG's instances go with their GPU. The capabilities to configure MIG and to manage the fabric
// reach other tenants' GPUs, and are never granted.
bool GpuGrant::GrantsCapability(unsigned minor) const {
  const std::string name = host::MigCapabilityName(minor);
  // Every sandbox would have the monitor, and with it a way to close one of the broker's fds.
  if (name == "monitor") return !host::ClosesStrangeFds(driver_version_);
  return std::ranges::any_of(gpus_, [&](const GrantedGpu& gpu) {
    return !gpu.hidden && gpu.minor && name.starts_with(absl::StrCat("gpu", *gpu.minor, "/"));
  });
}

std::optional<GpuNode> GpuGrant::Find(dev_t number) const {
  return Judge(host::FindNvidiaNode(number));
}

std::optional<GpuNode> GpuGrant::Judge(const std::optional<nvidia::Node>& found) const {
  if (!found) return std::nullopt;
  GpuNode node = {*found, !reachable_};
  switch (node.kind) {
    case NodeKind::kGpu: {
      const auto gpu = std::ranges::find(gpus_, node.minor, &host::Gpu::minor);
      if (gpu == gpus_.end()) return std::nullopt;
      node.need = gpu->AsNeed();
      node.need->refused_by = gpu->refused_by;
      break;
    }
    case NodeKind::kCapability:
      return GrantsCapability(node.minor) ? std::optional(node) : std::nullopt;
    case NodeKind::kModeset:
      node.need = {.key = Key::kGpuCapabilities, .value = nvidia::kGraphics};
      break;
    case NodeKind::kImexChannel:
      node.need = {.key = Key::kImexChannels, .value = node.minor};
      break;
    case NodeKind::kStorage:
      node.need = {.key = Key::kStorage};
      break;
    case NodeKind::kGdrcopy:
      node.need = {.key = Key::kGdrcopy};
      break;
    case NodeKind::kShared:
      break;
  }
  node.hidden |= node.need && layers_.Refuses(*node.need);
  return node;
}

void GpuGrant::Narrow(sysfs::Selection& selection) const {
  if (gpus_.empty()) return;
  for (const std::string& name : nvidia::NodeNames()) selection.node_names.push_back(name);

  const std::string top = ParentOf(root_);
  const bool all = std::ranges::none_of(gpus_, &GrantedGpu::hidden);
  const std::vector<std::string> switches =
      all ? std::vector<std::string>{} : host::ScanNvSwitches(root_);
  if (!reachable_) selection.hidden_functions = switches;
  // NCCL mistakes an NVLink peer that is missing from /sys for an NVSwitch. So where GPUs may be
  // linked directly, the PCI folders of the hidden ones stay visible.
  const bool may_be_peers = reachable_ && switches.empty();
  for (const GrantedGpu& gpu : gpus_) {
    if (!gpu.hidden || gpu.pci_address.empty()) continue;
    if (!gpu.function.empty() && !may_be_peers) selection.hidden_functions.push_back(gpu.function);
    selection.hidden_paths.push_back(
        absl::StrCat(top, "/proc/driver/nvidia/gpus/", gpu.pci_address));
  }
  for (const auto& [key, path] : kModuleFiles) {
    if (!reachable_ || layers_.Refuses({.key = key})) selection.hidden_paths.push_back(top + path);
  }
}

}  // namespace rdmashim::grant
