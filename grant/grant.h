// The grant: which of the host's devices and nodes are the sandbox's, under its policy.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "grant/gpu_grant.h"
#include "grant/rdma_grant.h"
#include "host/nodes.h"
#include "sysfs_overlay/view_builder.h"

namespace rdmashim::grant {

// What narrows the policy's own lists of devices. An empty list narrows nothing.
struct Narrowing {
  std::vector<std::string> devices{};  // --device
  std::vector<std::string> gpus{};     // --gpu
  // For a container, the nodes in its spec, and for a task, those that Slurm allocated. It has no
  // others, in audit mode either.
  std::optional<std::vector<host::HostNode>> nodes{};
};

// A uverbs node, or rdma_cm.
struct RdmaNode {
  std::string path;
  std::optional<GrantedDevice> device;  // none: rdma_cm
  bool hidden;
};

enum class NodeState : uint8_t {
  kShown,
  kHidden,
  kUnknown,  // the broker would not open it under any policy
};

struct Grant {
  // `root` is where /sys is, and `host_gpus` are the GPUs found there.
  Grant(const policy::Layers& files, const Narrowing& narrowing, std::vector<host::Gpu> host_gpus,
        const std::string& root = "/sys");
  // A running sandbox's, under other layers. It has the hardware that was found at its start.
  Grant(const policy::Layers& files, const Narrowing& narrowing, const Grant& earlier);

  // The nodes that the broker opens for a program, granted or not.
  [[nodiscard]] std::optional<RdmaNode> FindRdmaNode(dev_t number) const;
  [[nodiscard]] std::optional<GpuNode> FindGpuNode(dev_t number) const;

  // Whether this is a container whose spec lacks the node.
  [[nodiscard]] bool IsMissingFromSpec(dev_t number) const;

  // Where the host has the node that the sandbox has at `path`.
  [[nodiscard]] std::string SourceOf(const std::string& path) const;

  [[nodiscard]] NodeState StateOf(dev_t number) const;

  // What the sandbox sees of /sys.
  [[nodiscard]] sysfs::Selection Selection() const;

  std::string sysfs_root;
  std::optional<std::vector<host::HostNode>> nodes;  // as in Narrowing
  RdmaGrant rdma;
  GpuGrant gpus;
  // What commands are judged by: the files, the narrowing, and the defaults that follow from these.
  policy::Layers layers;
};

}  // namespace rdmashim::grant
