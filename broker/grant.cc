#include "broker/grant.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rdmashim::broker {
namespace {

using sysfs::RdmaDevice;

bool Matches(const std::string& pattern, const RdmaDevice& device) {
  return fnmatch(pattern.c_str(), device.name.c_str(), 0) == 0 ||
         absl::EqualsIgnoreCase(pattern, device.pci_address) ||
         absl::EqualsIgnoreCase("0000:" + pattern, device.pci_address);
}

std::string Names(const std::vector<RdmaDevice>& devices) {
  if (devices.empty()) return "none";
  return absl::StrJoin(devices, ", ",
                       [](std::string* out, const RdmaDevice& device) { *out += device.name; });
}

}  // namespace

Grant::Grant(const std::vector<Patterns>& lists, std::string sysfs) : sysfs_(std::move(sysfs)) {
  if (lists.empty()) return;
  const std::vector<RdmaDevice> devices = sysfs::ListRdmaDevices(sysfs_);
  std::vector<RdmaDevice>& granted = granted_.emplace();
  for (const RdmaDevice& device : devices) {
    const bool everywhere = std::ranges::all_of(lists, [&](const Patterns& patterns) {
      return std::ranges::any_of(patterns, [&](const auto& one) { return Matches(one, device); });
    });
    (everywhere ? granted : hidden_).push_back(device);
  }
  for (const Patterns& patterns : lists) {
    for (const std::string& pattern : patterns) {
      if (std::ranges::none_of(devices, [&](const auto& one) { return Matches(pattern, one); })) {
        warnings_.push_back(absl::StrCat("no RDMA device matches \"", absl::CEscape(pattern),
                                         "\"; this host has ", Names(devices)));
      }
    }
  }
}

std::optional<RdmaDevice> Grant::Find(dev_t number) const {
  const std::vector<RdmaDevice> present = sysfs::ListRdmaDevices(sysfs_);
  const auto device = std::ranges::find(present, number, &RdmaDevice::number);
  if (device == present.end()) return std::nullopt;
  // A number is reused when its device is removed, so it must still be the same device.
  const auto same = [&](const RdmaDevice& granted) {
    return granted.guid == device->guid && granted.pci_address == device->pci_address &&
           granted.number == number;
  };
  if (granted_ && std::ranges::none_of(*granted_, same)) return std::nullopt;
  return *device;
}

bool Grant::IsCmNode(dev_t number) const {
  return (!granted_ || !granted_->empty()) && sysfs::CmNodeNumber(sysfs_) == number;
}

bool Grant::HasGuid(uint64_t guid) const {
  return !granted_ || (std::ranges::count(*granted_, guid, &RdmaDevice::guid) > 0 &&
                       std::ranges::count(hidden_, guid, &RdmaDevice::guid) == 0);
}

}  // namespace rdmashim::broker
