#include "broker/grant.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "policy/policy.h"

namespace rdmashim::broker {
namespace {

using sysfs::RdmaDevice;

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

Grant::Grant(const std::vector<Patterns>& lists, std::string sysfs)
    : sysfs_(std::move(sysfs)), restricted_(!lists.empty()) {
  for (const RdmaDevice& device : sysfs::ListRdmaDevices(sysfs_)) {
    initial_.push_back({device, std::ranges::all_of(lists, [&](const Patterns& patterns) {
                          return std::ranges::any_of(
                              patterns, [&](const auto& one) { return Matches(one, device); });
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

std::vector<GrantedDevice> Grant::Present() const {
  std::vector<GrantedDevice> present;
  for (const RdmaDevice& device : sysfs::ListRdmaDevices(sysfs_)) {
    // A number is reused when its device is removed, so it must still be the same device.
    const auto same = [&](const GrantedDevice& known) {
      return known.granted && known.guid == device.guid &&
             known.pci_address == device.pci_address && known.number == device.number;
    };
    present.push_back({device, !restricted_ || std::ranges::any_of(initial_, same)});
  }
  return present;
}

std::optional<GrantedDevice> Grant::Find(dev_t number) const {
  const std::vector<GrantedDevice> present = Present();
  const auto device = std::ranges::find(present, number, &RdmaDevice::number);
  return device == present.end() ? std::nullopt : std::optional(*device);
}

bool Grant::GrantsName(const std::string& name) const {
  return std::ranges::any_of(Present(), [&](const GrantedDevice& device) {
    return device.granted && device.name == name;
  });
}

GrantedDevice Grant::FindByGuid(uint64_t guid) const {
  std::optional<GrantedDevice> device = LeastGranted(initial_, guid);
  if (!device) device = LeastGranted(Present(), guid);
  if (device) return *device;
  GrantedDevice unlisted;  // it has no uverbs node
  unlisted.name = absl::StrFormat("%016x", guid);
  return unlisted;
}

}  // namespace rdmashim::broker
