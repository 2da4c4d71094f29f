// Where this host's device nodes can be reached.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "protocol/handshake.h"

namespace rdmashim::sandbox {

inline constexpr const char* kNodeFolder = "/dev/infiniband";

inline constexpr std::array<const char*, 3> kNodeFolders = {kNodeFolder, "/dev/nvidia-caps",
                                                            "/dev/nvidia-caps-imex-channels"};

// Every path at which a mount in `mountinfo` shows a node folder or a part of it. A chroot with
// its own mount of /dev is such a place, and Landlock would let it through under its parent's rule.
// A last name of "*" stands for whichever guarded nodes are in that folder.
std::vector<std::string> NodePaths(const std::string& mountinfo);

// The numbers of the RDMA nodes, given the text of /proc/devices.
std::vector<protocol::NodePattern> NodePatterns(const std::string& devices,
                                                std::optional<dev_t> cm_node);

inline protocol::NodePattern AllOfMajor(unsigned number) {
  return {makedev(number, 0), makedev(~0U, 0)};
}

inline bool IsAmong(std::span<const protocol::NodePattern> patterns, dev_t number) {
  return std::ranges::any_of(patterns, [number](const auto& one) { return one.Matches(number); });
}

struct HostNode {
  std::string path;
  dev_t number;
  mode_t mode;
  uid_t user;
  gid_t group;
};

// The RDMA and NVIDIA nodes in /dev, sorted by folder and name.
std::vector<HostNode> HostNodes();

// Stops soon after `most` bytes.
absl::StatusOr<std::string> ReadProcFile(const std::string& path, size_t most = SIZE_MAX);

}  // namespace rdmashim::sandbox
