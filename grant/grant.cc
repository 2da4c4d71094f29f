#include "grant/grant.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace rdmashim::grant {
namespace {

policy::Layers Narrowed(const policy::Layers& layers, const Narrowing& narrowing) {
  return layers.WithOptions(narrowing.devices, narrowing.gpus);
}

// Unless the job names gpu.dmabuf, it is on exactly when a NIC is granted.
policy::Layers WithDmabufDefault(const policy::Layers& layers, const RdmaGrant& rdma) {
  if (layers.job().policy[policy::Key::kDmabuf].set_in_file) return layers;
  // Going by the layers in audit mode too, they could have an enforcing one refuse more.
  const auto counts = [&](const GrantedDevice& device) {
    return layers.job().policy.enforce() ? !device.hidden : device.granted();
  };
  return layers.WithJobValue(policy::Key::kDmabuf,
                             {.number = std::ranges::any_of(rdma.initial(), counts)});
}

std::optional<std::vector<dev_t>> NodeNumbers(const Narrowing& narrowing) {
  if (!narrowing.nodes) return std::nullopt;
  std::vector<dev_t> numbers;
  for (const host::HostNode& node : *narrowing.nodes) numbers.push_back(node.number);
  return numbers;
}

}  // namespace

Grant::Grant(const policy::Layers& files, const Narrowing& narrowing,
             std::vector<host::Gpu> host_gpus, const std::string& root)
    : sysfs_root(root),
      nodes(narrowing.nodes),
      rdma(Narrowed(files, narrowing), root, NodeNumbers(narrowing)),
      gpus(Narrowed(files, narrowing), std::move(host_gpus), root, NodeNumbers(narrowing)),
      layers(WithDmabufDefault(Narrowed(files, narrowing), rdma)) {}

Grant::Grant(const policy::Layers& files, const Narrowing& narrowing, const Grant& earlier)
    : sysfs_root(earlier.sysfs_root),
      nodes(narrowing.nodes),
      rdma(Narrowed(files, narrowing), earlier.rdma),
      gpus(Narrowed(files, narrowing), {earlier.gpus.gpus().begin(), earlier.gpus.gpus().end()},
           sysfs_root, NodeNumbers(narrowing)),
      layers(WithDmabufDefault(Narrowed(files, narrowing), rdma)) {}

std::optional<RdmaNode> Grant::FindRdmaNode(dev_t number) const {
  if (host::CmNodeNumber(sysfs_root) == number) {
    return RdmaNode{absl::StrCat(host::kNodeFolder, "/rdma_cm"), {}, rdma.HidesAll()};
  }
  const std::optional<GrantedDevice> device = rdma.Find(number);
  if (!device) return std::nullopt;
  return RdmaNode{absl::StrCat(host::kNodeFolder, "/", device->node), device, device->hidden};
}

std::optional<GpuNode> Grant::FindGpuNode(dev_t number) const {
  // Finding out whether a number is NVIDIA's takes a reading of /proc/devices.
  if (!gpus.reachable() || std::ranges::count(rdma.initial(), number, &GrantedDevice::number) != 0)
    return std::nullopt;
  std::optional<GpuNode> node = gpus.Find(number);
  return node && !node->passed_through() ? node : std::nullopt;
}

bool Grant::IsMissingFromSpec(dev_t number) const {
  return nodes && std::ranges::count(*nodes, number, &host::HostNode::number) == 0;
}

std::string Grant::SourceOf(const std::string& path) const {
  if (!nodes) return path;
  const auto found = std::ranges::find(*nodes, path, &host::HostNode::path);
  return found == nodes->end() ? path : found->source();
}

NodeState Grant::StateOf(dev_t number) const {
  const auto state = [](bool hidden) { return hidden ? NodeState::kHidden : NodeState::kShown; };
  if (IsMissingFromSpec(number)) return NodeState::kUnknown;
  if (const std::optional<GpuNode> gpu = FindGpuNode(number)) return state(gpu->hidden);
  const std::optional<RdmaNode> node = FindRdmaNode(number);
  return node ? state(node->hidden) : NodeState::kUnknown;
}

sysfs::Selection Grant::Selection() const {
  sysfs::Selection selection = {.root = sysfs_root, .node_names = {"umad0", "issm0", "ucm0"}};
  // udev's other names for the nodes.
  for (const char* folder : {"/by-ibdev", "/by-path"}) {
    for (const std::string& name : ListFolder(absl::StrCat(host::kNodeFolder, folder))) {
      selection.node_names.push_back(name);
    }
  }
  gpus.Narrow(selection);

  if (rdma.hides()) {
    selection.expects_more = rdma.ExpectsMore();
    selection.node_names.insert(selection.node_names.end(), {"uverbs0", "rdma_cm"});
    selection.devices.emplace();
    for (const GrantedDevice& device : rdma.initial()) {
      if (!device.hidden) selection.devices->push_back(device.name);
    }
  }
  const policy::Policy& policy = layers.enforced();
  selection.sets_gid = policy.Restricts(policy::Key::kSetGid);
  if (policy.Restricts(policy::Key::kSources)) {
    selection.gids.emplace();
    for (const auto& [first, last] : policy[policy::Key::kSources].addresses.ranges()) {
      selection.gids->push_back({first, last});
    }
  }
  return selection;
}

}  // namespace rdmashim::grant
