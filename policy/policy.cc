#include "policy/policy.h"

#include <fnmatch.h>
#include <strings.h>

namespace rdmashim::policy {

namespace {

// The domain may be left out, or have the eight digits that nvidia-smi prints.
bool AddressMatches(const std::string& pattern, std::string_view pci_address) {
  const std::string address(pci_address);
  return !address.empty() && (strcasecmp(pattern.c_str(), address.c_str()) == 0 ||
                              strcasecmp(("0000:" + pattern).c_str(), address.c_str()) == 0 ||
                              strcasecmp(pattern.c_str(), ("0000" + address).c_str()) == 0);
}

}  // namespace

bool DeviceMatches(const std::string& pattern, std::string_view name,
                   std::string_view pci_address) {
  return fnmatch(pattern.c_str(), std::string(name).c_str(), 0) == 0 ||
         AddressMatches(pattern, pci_address);
}

bool GpuMatches(const std::string& pattern, const Need& gpu) {
  return pattern == std::to_string(gpu.value) || AddressMatches(pattern, gpu.pci_address) ||
         (!gpu.device.empty() && strcasecmp(pattern.c_str(), std::string(gpu.device).c_str()) == 0);
}

bool Policy::AcceptsDriver(const std::string& version) const {
  return (accepted & kNvidiaDriver) != 0 ||
         std::ranges::any_of(accepted_drivers, [&](const std::string& one) {
           return (version + ".").starts_with(one + ".");
         });
}

bool Policy::Allows(const Need& need) const {
  return AllowsByItself(need) && (!ceiling || ceiling->AllowsByItself(need));
}

bool Policy::AllowsByItself(const Need& need) const {
  switch (need.rule) {
    case Rule::kDevices:
      return !devices || std::ranges::any_of(*devices, [&](const std::string& pattern) {
        return DeviceMatches(pattern, need.device, need.pci_address);
      });
    case Rule::kLimits:
      return need.value <= limits[static_cast<size_t>(need.resource)].value_or(UINT64_MAX);
    case Rule::kGpuDevices:
      return !gpu.devices || std::ranges::any_of(*gpu.devices, [&](const std::string& pattern) {
        return GpuMatches(pattern, need);
      });
    case Rule::kGpuCapabilities:
      return (gpu.capabilities & need.value) != 0;
    case Rule::kPeermem:
      return gpu.peermem;
    case Rule::kStorage:
      return gpu.storage;
    case Rule::kGdrcopy:
      return gpu.gdrcopy;
    case Rule::kImexChannels:
    case Rule::kPeers:
    case Rule::kSources:
    case Rule::kPkeys:
    case Rule::kTrafficClasses:
    case Rule::kServiceLevels:
      break;
    default:
      return rules.Allows(need);
  }
  const auto found = listed.find(need.rule);
  if (found == listed.end()) return true;
  const Listed& list = found->second;
  if (need.self && list.self) return true;
  if (need.address) return list.addresses.contains(*need.address);
  // Full membership of a partition includes limited membership.
  constexpr uint64_t kFullMember = 0x8000;
  return list.numbers.contains(need.value) ||
         (need.rule == Rule::kPkeys && list.numbers.contains(need.value | kFullMember));
}

bool Policy::RestrictsPaths() const {
  return Has(Rule::kPeers) || Has(Rule::kSources) || Has(Rule::kTrafficClasses) ||
         Has(Rule::kServiceLevels);
}

}  // namespace rdmashim::policy
