// The device cgroup, which keeps an imposed sandbox from the nodes. It is all that stops a node
// being made, or reopened through /proc/self/fd.
#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "host/nodes.h"
#include "protocol/handshake.h"

namespace rdmashim::sandbox {

std::vector<protocol::NodePattern> GuardedBy(const protocol::Confinement& confinement);

struct AllowedNodes {
  std::vector<host::HostNode> to_root;
  std::vector<host::HostNode> to_others;
};

// Those of the host's `guarded` nodes that the process's device cgroup lets through. No interface
// tells, so a child goes there and tries. Without CAP_SETUID both lists are root's.
absl::StatusOr<AllowedNodes> ProbeDeviceCgroup(pid_t process,
                                               std::span<const protocol::NodePattern> guarded);

// Denies the nodes, in this cgroup v2 folder and below, to every real uid but 0. What was denied
// there stays denied, and no program further down can allow them.
absl::Status DenyToUsers(const std::string& folder, std::span<const protocol::NodePattern> guarded);

}  // namespace rdmashim::sandbox
