#include "grant/other_nodes.h"

#include "absl/strings/str_cat.h"
#include "policy/implied.h"
#include "policy/types.h"

namespace rdmashim::grant {

std::vector<OtherNode> OtherNodes() {
  std::vector<OtherNode> nodes;
  for (size_t i = 0; i < kOtherKeys.size(); ++i) {
    for (host::HostNode& node : host::NodesOf(host::kOtherDrivers[i]))
      nodes.push_back({std::move(node), kOtherKeys[i]});
  }
  return nodes;
}

std::vector<host::OtherDriver> ShutDrivers(const policy::Layers& layers) {
  std::vector<host::OtherDriver> shut;
  for (size_t i = 0; i < kOtherKeys.size(); ++i) {
    if (layers.Refuses({.key = kOtherKeys[i]})) shut.push_back(host::kOtherDrivers[i]);
  }
  return shut;
}

std::vector<std::string> OpenNodeWarnings(const policy::Layers& layers) {
  std::vector<std::string> warnings;
  std::optional<policy::Key> named;
  for (const OtherNode& other : OtherNodes()) {
    if (other.IsOnlyForDisplay() || other.key == named || layers.Refuses({.key = other.key}))
      continue;
    for (const policy::Layer& layer : layers.all()) {
      const std::optional<policy::Key> rule = policy::RuleUndoneBy(other.key, layer.policy);
      if (!rule || !layer.policy[other.key].set_in_file || other.key == named) continue;
      named = other.key;
      warnings.push_back(absl::StrCat(other.node.path, " is open, and ", policy::NameOf(*rule),
                                      " does not hold there; leave ", policy::NameOf(other.key),
                                      " out to shut it"));
    }
  }
  return warnings;
}

}  // namespace rdmashim::grant
