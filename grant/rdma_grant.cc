#include "grant/rdma_grant.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "host/netlink.h"
#include "policy/values.h"

namespace rdmashim::grant {
namespace {

using host::RdmaDevice;

std::string Names(const std::vector<GrantedDevice>& devices) {
  if (devices.empty()) return "none";
  return absl::StrJoin(devices, ", ",
                       [](std::string* out, const RdmaDevice& device) { *out += device.name; });
}

// A device that was in another network namespace had no GUID to read.
bool IsSameHardware(const RdmaDevice& known, const RdmaDevice& device) {
  return known.pci_address == device.pci_address &&
         (known.guid == device.guid || (known.guid == 0 && known.number == device.number));
}

}  // namespace

RdmaGrant::RdmaGrant(policy::Layers layers, std::string sysfs,
                     const std::optional<std::vector<dev_t>>& nodes)
    : layers_(std::move(layers)), sysfs_(std::move(sysfs)), is_container_(nodes.has_value()) {
  for (const RdmaDevice& device : host::ListRdmaDevices(sysfs_)) {
    const bool listed = !nodes || std::ranges::count(*nodes, device.number) != 0;
    initial_.push_back(With(device, Match(device) | (listed ? 0 : policy::kContainerSpec)));
  }
  CheckPatterns();
}

RdmaGrant::RdmaGrant(policy::Layers layers, const RdmaGrant& earlier)
    : layers_(std::move(layers)), sysfs_(earlier.sysfs_), is_container_(earlier.is_container_) {
  for (const GrantedDevice& device : earlier.initial_) {
    initial_.push_back(With(device, Match(device) | (device.refused_by & policy::kContainerSpec)));
  }
  CheckPatterns();
}

void RdmaGrant::CheckPatterns() {
  for (const policy::Layer& layer : layers_.all()) {
    for (const std::string& pattern : layer.policy[policy::Key::kDevices].entries) {
      const bool found = std::ranges::any_of(initial_, [&](const RdmaDevice& one) {
        return policy::DeviceMatches(pattern, one.name, one.pci_address);
      });
      expects_more_ |=
          !is_container_ && (!found || pattern.find_first_of("*?[") != std::string::npos);
      if (found) continue;
      warnings_.push_back(absl::StrCat("no RDMA device matches \"", absl::CEscape(pattern),
                                       "\"; this host has ", Names(initial_)));
    }
  }
}

bool RdmaGrant::restricted() const {
  return is_container_ || layers_.combined().Restricts(policy::Key::kDevices);
}

bool RdmaGrant::hides() const {
  return is_container_ || layers_.enforced().Restricts(policy::Key::kDevices);
}

bool RdmaGrant::HidesAll() const {
  return hides() && std::ranges::all_of(initial_, &GrantedDevice::hidden) &&
         std::ranges::all_of(Present(), &GrantedDevice::hidden);
}

GrantedDevice RdmaGrant::With(const RdmaDevice& device, policy::LayerSet refused) const {
  return {device, refused, layers_.AnyEnforces(refused)};
}

policy::LayerSet RdmaGrant::Match(const RdmaDevice& device) const {
  return layers_.Refusing(
      {.key = policy::Key::kDevices, .device = device.name, .pci_address = device.pci_address});
}

GrantedDevice RdmaGrant::Judge(const RdmaDevice& device) const {
  std::optional<policy::LayerSet> any_twin;
  std::optional<policy::LayerSet> same_name;
  for (const GrantedDevice& known : initial_) {
    if (!IsSameHardware(known, device)) continue;
    if (known.inode == device.inode) return With(device, known.refused_by);
    any_twin = any_twin.value_or(0) | known.refused_by;
    if (known.name == device.name) same_name = known.refused_by;
  }
  // The device was removed and made again. Software devices may share a GUID, and differ only in
  // name.
  if (any_twin) return With(device, same_name.value_or(*any_twin));
  // A VF gets a new GUID each time that it is handed out, and may still be another tenant's.
  policy::LayerSet refused = Match(device) | (is_container_ ? policy::kContainerSpec : 0);
  for (const GrantedDevice& known : initial_) {
    if (!device.pci_address.empty() && known.pci_address == device.pci_address)
      refused |= known.refused_by;
  }
  return With(device, refused);
}

std::vector<GrantedDevice> RdmaGrant::Present() const {
  std::vector<GrantedDevice> present;
  for (const RdmaDevice& device : host::ListRdmaDevices(sysfs_)) present.push_back(Judge(device));
  return present;
}

// A host may have hundreds of devices, and libraries look each one up.
std::optional<GrantedDevice> RdmaGrant::Find(dev_t number) const {
  const auto known = std::ranges::find(initial_, number, &RdmaDevice::number);
  const auto again =
      known == initial_.end() ? std::nullopt : host::ReadRdmaDevice(known->node, sysfs_);
  if (again && again->number == number) return Judge(*again);

  const std::vector<GrantedDevice> present = Present();
  const auto device = std::ranges::find(present, number, &RdmaDevice::number);
  return device == present.end() ? std::nullopt : std::optional(*device);
}

bool RdmaGrant::ShowsName(const std::string& name) const {
  if (!hides()) return true;
  const auto known = std::ranges::find(initial_, name, &RdmaDevice::name);
  const auto again =
      known == initial_.end() ? std::nullopt : host::ReadRdmaDevice(known->node, sysfs_);
  if (again && again->name == name) return !Judge(*again).hidden;
  return std::ranges::any_of(
      Present(), [&](const GrantedDevice& one) { return one.name == name && !one.hidden; });
}

bool RdmaGrant::ShowsFolder(uint64_t inode) const {
  const std::string name = host::DeviceOfFolder(inode, sysfs_);
  return !name.empty() && ShowsName(name);
}

std::optional<GrantedDevice> RdmaGrant::LastKnown(uint32_t index) const {
  const MutexLock lock(by_index_->mutex);
  const auto known = by_index_->devices.find(index);
  return known == by_index_->devices.end() ? std::nullopt : std::optional(known->second);
}

GrantedDevice RdmaGrant::FindByGuid(uint64_t guid, uint32_t index) const {
  if (auto known = LastKnown(index); known && host::IsUnchanged(*known)) return *std::move(known);
  std::vector<GrantedDevice> devices = Present();
  std::erase_if(devices, [&](const GrantedDevice& one) { return one.guid != guid; });
  if (devices.size() > 1) {
    const std::string name = host::DeviceName(index);
    std::erase_if(devices, [&](const GrantedDevice& one) { return one.name != name; });
  }
  if (devices.empty()) {  // it has gone, or has no uverbs node
    RdmaDevice unlisted;
    unlisted.name = absl::StrFormat("%016x", guid);
    return With(unlisted, Match(unlisted) | (is_container_ ? policy::kContainerSpec : 0));
  }
  const MutexLock lock(by_index_->mutex);
  return by_index_->devices[index] = devices[0];
}

}  // namespace rdmashim::grant
