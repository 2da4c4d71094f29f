#include "grant/grant.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace rdmashim::grant {
namespace {

std::vector<RdmaGrant::Patterns> DeviceLists(const policy::Policy& policy,
                                             const Narrowing& narrowing) {
  std::vector<RdmaGrant::Patterns> lists;
  for (const policy::Policy* layer : {&policy, policy.ceiling.get()}) {
    if (layer != nullptr && layer->Restricts(policy::Key::kDevices)) {
      lists.push_back((*layer)[policy::Key::kDevices].entries);
    }
  }
  if (!narrowing.devices.empty()) lists.push_back(narrowing.devices);
  return lists;
}

std::optional<std::vector<dev_t>> NodeNumbers(const Narrowing& narrowing) {
  if (!narrowing.nodes) return std::nullopt;
  std::vector<dev_t> numbers;
  for (const host::HostNode& node : *narrowing.nodes) numbers.push_back(node.number);
  return numbers;
}

}  // namespace

Grant::Grant(const policy::Policy& policy, const Narrowing& narrowing,
             std::vector<host::Gpu> host_gpus, const std::string& root)
    : sysfs_root(root),
      nodes(narrowing.nodes),
      rdma(DeviceLists(policy, narrowing), root, NodeNumbers(narrowing)),
      gpus(policy, narrowing.gpus, std::move(host_gpus), root, NodeNumbers(narrowing)) {}

std::optional<RdmaNode> Grant::FindRdmaNode(dev_t number) const {
  if (host::CmNodeNumber(sysfs_root) == number) {
    return RdmaNode{absl::StrCat(host::kNodeFolder, "/rdma_cm"), {}, !rdma.empty()};
  }
  const std::optional<GrantedDevice> device = rdma.Find(number);
  if (!device) return std::nullopt;
  return RdmaNode{absl::StrCat(host::kNodeFolder, "/", device->node), device, device->granted};
}

std::optional<GpuNode> Grant::FindGpuNode(const policy::Policy& policy, dev_t number) const {
  if (!gpus.reachable()) return std::nullopt;
  std::optional<GpuNode> node = gpus.Find(policy, number);
  return node && !node->passed_through() ? node : std::nullopt;
}

bool Grant::IsMissingFromSpec(dev_t number) const {
  return nodes && std::ranges::count(*nodes, number, &host::HostNode::number) == 0;
}

NodeState Grant::StateOf(const policy::Policy& policy, dev_t number) const {
  const auto state = [&](bool granted) {
    return granted || !policy.enforce() ? NodeState::kShown : NodeState::kHidden;
  };
  if (IsMissingFromSpec(number)) return NodeState::kUnknown;
  if (const std::optional<GpuNode> gpu = FindGpuNode(policy, number)) return state(gpu->granted);
  const std::optional<RdmaNode> node = FindRdmaNode(number);
  return node ? state(node->granted) : NodeState::kUnknown;
}

sysfs::Selection Grant::Selection(const policy::Policy& policy) const {
  sysfs::Selection selection = {.root = sysfs_root, .node_names = {"umad0", "issm0", "ucm0"}};
  // udev's other names for the nodes.
  for (const char* folder : {"/by-ibdev", "/by-path"}) {
    for (const std::string& name : ListFolder(absl::StrCat(host::kNodeFolder, folder))) {
      selection.node_names.push_back(name);
    }
  }
  gpus.Narrow(policy, selection);
  if (!policy.enforce()) return selection;
  if (rdma.restricted()) {
    selection.node_names.insert(selection.node_names.end(), {"uverbs0", "rdma_cm"});
    selection.devices.emplace();
    for (const GrantedDevice& device : rdma.initial()) {
      if (device.granted) selection.devices->push_back(device.name);
    }
  }
  if (policy.Restricts(policy::Key::kSources)) {
    selection.gids.emplace();
    for (const auto& [first, last] : policy[policy::Key::kSources].addresses.ranges()) {
      selection.gids->push_back({first, last});
    }
  }
  return selection;
}

void ApplyDmabufDefault(policy::Policy& policy, const RdmaGrant& rdma) {
  policy::Value& dmabuf = policy[policy::Key::kDmabuf];
  if (!dmabuf.set_in_file)
    dmabuf.number = std::ranges::any_of(rdma.initial(), &GrantedDevice::granted);
}

}  // namespace rdmashim::grant
