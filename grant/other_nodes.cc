#include "grant/other_nodes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "policy/types.h"

namespace rdmashim::grant {
namespace {

// The first key that a file sets to forbid something which this driver would give all the same.
const policy::KeyRow* RuleUndoneBy(policy::Key other, const policy::Layers& layers) {
  using policy::Key;
  const auto is_undone = [&](const policy::KeyRow& row) {
    const bool concerns = policy::RowOf(other).table() == "gpu"
                              ? row.key == Key::kGpuDevices || row.key == Key::kDmabuf
                              : row.table().starts_with("rdma") &&
                                    row.syntax.type != policy::Type::kSwitch &&
                                    row.key != Key::kDevx;
    return concerns && std::ranges::any_of(layers.all(), [&](const policy::Layer& layer) {
             const policy::Value& value = layer.policy[row.key];
             const uint64_t usual = row.default_value.value_or(0);
             return value.set_in_file && (!row.default_value || (usual & ~value.number) != 0);
           });
  };
  const auto* found = std::ranges::find_if(policy::kKeys, is_undone);
  return found == policy::kKeys.end() ? nullptr : found;
}

}  // namespace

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

std::vector<std::string> OpenNodeWarnings(const policy::Layers& layers, bool even_if_chosen) {
  std::vector<std::string> warnings;
  for (size_t i = 0; i < kOtherKeys.size(); ++i) {
    const policy::Key key = kOtherKeys[i];
    const bool chosen = std::ranges::any_of(
        layers.all(), [key](const policy::Layer& layer) { return layer.policy[key].set_in_file; });
    const policy::KeyRow* rule = RuleUndoneBy(key, layers);
    if (rule == nullptr || layers.Refuses({.key = key}) || (chosen && !even_if_chosen)) continue;
    std::vector<host::HostNode> nodes = host::NodesOf(host::kOtherDrivers[i]);
    // Nearly every server has a card for its console, and that has no render node.
    std::erase_if(
        nodes, [](const host::HostNode& node) { return node.path.starts_with("/dev/dri/card"); });
    if (nodes.empty()) continue;
    warnings.push_back(absl::StrCat(
        nodes[0].path, " is open, and ", policy::NameOf(rule->key), " does not hold there; set ",
        policy::NameOf(key), " to false to shut it", chosen ? "" : ", or to true to accept that"));
  }
  return warnings;
}

}  // namespace rdmashim::grant
