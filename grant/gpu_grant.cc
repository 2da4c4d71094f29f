#include "grant/gpu_grant.h"

#include <sys/sysmacros.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "nvidia/abi.h"
#include "nvidia/rows.h"
#include "host/nodes.h"
#include "base/files.h"

namespace rdmashim::broker {
namespace {

using dmabuf::NodeKind;
using policy::Need;
using policy::Rule;

unsigned BranchOf(const std::string& version) {
  return static_cast<unsigned>(strtoul(version.c_str(), nullptr, 10));
}

// What a program looks for to learn that it has a feature, below /sys and /proc.
struct ModuleFile {
  Rule rule;
  const char* path;
};
constexpr auto kModuleFiles = std::to_array<ModuleFile>({
    {Rule::kPeermem, "/sys/module/nvidia_peermem"},
    {Rule::kPeermem, "/sys/module/nv_peer_mem"},
    {Rule::kPeermem, "/sys/kernel/mm/memory_peers"},
    {Rule::kStorage, "/sys/module/nvidia_fs"},
    {Rule::kStorage, "/proc/driver/nvidia-fs"},
    {Rule::kGdrcopy, "/sys/module/gdrdrv"},
    {Rule::kGdrcopy, "/proc/driver/gdrdrv"},
});

}  // namespace

Need GrantedGpu::AsNeed() const {
  return {.rule = Rule::kGpuDevices, .value = index, .device = uuid, .pci_address = pci_address};
}

GpuGrant::GpuGrant(const policy::Policy& policy, const std::vector<std::string>& wanted,
                   std::vector<sysfs::Gpu> gpus, const std::string& root,
                   const std::optional<std::vector<dev_t>>& nodes)
    : root_(root), driver_version_(gpus.empty() ? "" : sysfs::NvidiaDriverVersion(root)) {
  for (sysfs::Gpu& found : gpus) {
    GrantedGpu& gpu = gpus_.emplace_back(GrantedGpu{std::move(found)});
    const auto matches = [&](const auto& one) { return policy::GpuMatches(one, gpu.AsNeed()); };
    gpu.granted =
        policy.Allows(gpu.AsNeed()) && (wanted.empty() || std::ranges::any_of(wanted, matches));
    if (nodes) {
      gpu.granted &=
          gpu.minor && std::ranges::count(*nodes, makedev(dmabuf::kNvidiaMajor, *gpu.minor)) != 0;
    }
  }
  reachable_ = policy.enforce ? Any() : !gpus_.empty();
  for (const auto& list : {policy.gpu.devices.value_or(std::vector<std::string>{}), wanted}) {
    for (const std::string& name : list) {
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

bool GpuGrant::Any() const { return std::ranges::any_of(gpus_, &GrantedGpu::granted); }

bool IsKnownDriver(const std::string& version) {
  return BranchOf(version) >= dmabuf::kOldestDriver && BranchOf(version) <= dmabuf::kNewestDriver;
}

unsigned GpuGrant::driver() const {
  const unsigned branch = BranchOf(driver_version_);
  return branch == 0 ? dmabuf::kNewestDriver
                     : std::clamp(branch, dmabuf::kOldestDriver, dmabuf::kNewestDriver);
}

absl::Status GpuGrant::CheckDriver(const policy::Policy& policy) const {
  if (!reachable_ || IsKnownDriver(driver_version_) || policy.AcceptsDriver(driver_version_)) {
    return absl::OkStatus();
  }
  const bool unreadable = driver_version_.empty();
  return absl::FailedPreconditionError(absl::StrCat(
      "the NVIDIA driver is ", unreadable ? "of an unreadable version" : driver_version_,
      ", and rdmashim knows the ioctls of ", dmabuf::kOldestDriver, " to ", dmabuf::kNewestDriver,
      "; upgrade rdmashim, grant no GPU with gpu.devices = [], or use the nearest tables with "
      "accept = [\"",
      unreadable ? "nvidia_driver" : driver_version_, "\"]"));
}

std::vector<protocol::NodePattern> GpuGrant::Guarded(const policy::Policy& policy,
                                                     const std::string& devices) const {
  std::vector<protocol::NodePattern> patterns;
  const std::vector<dmabuf::Major> majors = dmabuf::NvidiaMajors(devices);
  for (const dmabuf::Major& major : majors) {
    const std::optional<GpuNode> node =
        Judge(policy, dmabuf::FindNode(majors, makedev(major.number, 0)));
    if (!node || !node->passed_through() || (policy.enforce && !node->granted)) {
      patterns.push_back(sandbox::AllOfMajor(major.number));
    }
  }
  return patterns;
}

// MIG's instances go with their GPU. The capabilities to configure MIG and to manage the fabric
// reach other tenants' GPUs, and are never granted.
bool GpuGrant::GrantsCapability(unsigned minor) const {
  std::ifstream minors("/proc/driver/nvidia-caps/mig-minors");
  std::string name;
  for (unsigned number = 0; minors >> name >> number;) {
    if (number != minor) continue;
    return name == "monitor" || std::ranges::any_of(gpus_, [&](const GrantedGpu& gpu) {
             return gpu.granted && gpu.minor &&
                    name.starts_with(absl::StrCat("gpu", *gpu.minor, "/"));
           });
  }
  return false;
}

std::optional<GpuNode> GpuGrant::Find(const policy::Policy& policy, dev_t number) const {
  // The other majors are read afresh, as nvidia-uvm is often loaded late.
  const std::string devices = major(number) == dmabuf::kNvidiaMajor
                                  ? ""
                                  : sandbox::ReadProcFile("/proc/devices").value_or("");
  return Judge(policy, dmabuf::FindNode(dmabuf::NvidiaMajors(devices), number));
}

std::optional<GpuNode> GpuGrant::Judge(const policy::Policy& policy,
                                       const std::optional<dmabuf::Node>& found) const {
  if (!found) return std::nullopt;
  GpuNode node = {*found, Any()};
  switch (node.kind) {
    case NodeKind::kGpu: {
      const auto gpu = std::ranges::find(gpus_, node.minor, &sysfs::Gpu::minor);
      if (gpu == gpus_.end()) return std::nullopt;
      return GpuNode{*found, gpu->granted, gpu->AsNeed()};
    }
    case NodeKind::kCapability:
      return GrantsCapability(node.minor) ? std::optional(node) : std::nullopt;
    case NodeKind::kModeset:
      node.need = {.rule = Rule::kGpuCapabilities, .value = dmabuf::kGraphics};
      break;
    case NodeKind::kImexChannel:
      node.need = {.rule = Rule::kImexChannels, .value = node.minor};
      break;
    case NodeKind::kStorage:
      node.need = {.rule = Rule::kStorage};
      break;
    case NodeKind::kGdrcopy:
      node.need = {.rule = Rule::kGdrcopy};
      break;
    case NodeKind::kShared:
      break;
  }
  node.granted &= !node.need || policy.Allows(*node.need);
  return node;
}

void GpuGrant::Narrow(const policy::Policy& policy, sysfs::Selection& selection) const {
  if (gpus_.empty()) return;
  for (const std::string& name : dmabuf::NodeNames()) selection.node_names.push_back(name);
  if (!policy.enforce) return;
  const std::string top = sysfs::ParentOf(root_);
  const bool all = std::ranges::all_of(gpus_, &GrantedGpu::granted);
  const std::vector<std::string> switches =
      all ? std::vector<std::string>{} : sysfs::ScanNvSwitches(root_);
  if (!Any()) selection.hidden_functions = switches;
  // NCCL takes an NVLink peer that it cannot find for an NVSwitch. So where GPUs may be linked
  // directly, their functions stay.
  const bool may_be_peers = Any() && switches.empty();
  for (const GrantedGpu& gpu : gpus_) {
    if (gpu.granted || gpu.pci_address.empty()) continue;
    if (!gpu.function.empty() && !may_be_peers) selection.hidden_functions.push_back(gpu.function);
    selection.hidden_paths.push_back(
        absl::StrCat(top, "/proc/driver/nvidia/gpus/", gpu.pci_address));
  }
  for (const auto& [rule, path] : kModuleFiles) {
    if (!Any() || !policy.Allows({.rule = rule})) selection.hidden_paths.push_back(top + path);
  }
}

}  // namespace rdmashim::broker
