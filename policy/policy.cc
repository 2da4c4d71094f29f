#include "policy/policy.h"

#include <fnmatch.h>
#include <strings.h>

namespace rdmashim::policy {

bool DeviceMatches(const std::string& pattern, std::string_view name,
                   std::string_view pci_address) {
  const std::string address(pci_address);
  return fnmatch(pattern.c_str(), std::string(name).c_str(), 0) == 0 ||
         (!address.empty() && (strcasecmp(pattern.c_str(), address.c_str()) == 0 ||
                               strcasecmp(("0000:" + pattern).c_str(), address.c_str()) == 0));
}

bool Policy::Allows(const Need& need) const {
  switch (need.rule) {
    case Rule::kDevices:
      return !devices || std::ranges::any_of(*devices, [&](const std::string& pattern) {
        return DeviceMatches(pattern, need.device, need.pci_address);
      });
    case Rule::kLimits:
      return need.value <= limits[static_cast<size_t>(need.resource)].value_or(UINT64_MAX);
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
