#include "grant/rdma_grant.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "policy/values.h"

namespace rdmashim::grant {
namespace {

using host::RdmaDevice;

bool Matches(const std::string& pattern, const RdmaDevice& device) {
  return policy::DeviceMatches(pattern, device.name, device.pci_address);
}

std::string Names(const std::vector<GrantedDevice>& devices) {
  if (devices.empty()) return "none";
  return absl::StrJoin(devices, ", ",
                       [](std::string* out, const RdmaDevice& device) { *out += device.name; });
}

std::optional<GrantedDevice> LeastGranted(const std::vector<GrantedDevice>& devices,
                                          uint64_t guid) {
  std::optional<GrantedDevice> found;
  for (const GrantedDevice& device : devices) {
    if (device.guid == guid && (!found || found->granted)) found = device;
  }
  return found;
}

}  // namespace

RdmaGrant::RdmaGrant(const std::vector<Patterns>& lists, std::string sysfs,
                     const std::optional<std::vector<dev_t>>& nodes)
    : sysfs_(std::move(sysfs)), restricted_(!lists.empty() || nodes) {
  for (const RdmaDevice& device : host::ListRdmaDevices(sysfs_)) {
    const bool listed = !nodes || std::ranges::count(*nodes, device.number) != 0;
    initial_.push_back({device, listed && std::ranges::all_of(lists, [&](const Patterns& patterns) {
                                  return std::ranges::any_of(patterns, [&](const auto& one) {
                                    return Matches(one, device);
                                  });
                                })});
  }
  for (const Patterns& patterns : lists) {
    for (const std::string& pattern : patterns) {
      if (std::ranges::none_of(initial_, [&](const auto& one) { return Matches(pattern, one); })) {
        warnings_.push_back(absl::StrCat("no RDMA device matches \"", absl::CEscape(pattern),
                                         "\"; this host has ", Names(initial_)));
      }
    }
  }
}

// A number is reused when its device is removed, so it must still be the same device. One that was
// in another network namespace had no GUID to read.
GrantedDevice RdmaGrant::Judge(const RdmaDevice& device) const {
  const auto same = [&](const GrantedDevice& known) {
    return known.granted && (known.guid == device.guid || known.guid == 0) &&
           known.pci_address == device.pci_address && known.number == device.number;
  };
  return {device, !restricted_ || std::ranges::any_of(initial_, same)};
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

bool RdmaGrant::GrantsName(const std::string& name) const {
  return !restricted_ || std::ranges::any_of(initial_, [&](const GrantedDevice& known) {
    if (!known.granted || ReadAttribute(absl::StrCat(sysfs_, "/class/infiniband_verbs/", known.node,
                                                     "/ibdev")) != name) {
      return false;
    }
    const std::optional<GrantedDevice> device = Find(known.number);
    return device && device->granted;
  });
}

GrantedDevice RdmaGrant::FindByGuid(uint64_t guid) const {
  std::optional<GrantedDevice> device = LeastGranted(initial_, guid);
  if (!device) device = LeastGranted(Present(), guid);
  if (device) return *device;
  GrantedDevice unlisted;  // it has no uverbs node
  unlisted.name = absl::StrFormat("%016x", guid);
  return unlisted;
}

}  // namespace rdmashim::grant
