// Where this host's device nodes can be reached.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fields.h"
#include "base/unique_fd.h"

namespace rdmashim::host {

inline constexpr const char* kNodeFolder = "/dev/infiniband";

inline constexpr std::array<const char*, 3> kNodeFolders = {kNodeFolder, "/dev/nvidia-caps",
                                                            "/dev/nvidia-caps-imex-channels"};

// Where NVIDIA's GPU Operator mounts its driver's container: the first line of
// /etc/rdmashim/nvidia-driver-root, or the Operator's default. If the file cannot be read, the
// functions below use the default, and confine::CheckHost lets no sandbox start.
absl::StatusOr<std::string> NvidiaDriverRoot();

// Every path at which a mount in `mountinfo` shows a node folder or a part of it. A chroot with
// its own mount of /dev is such a place, and Landlock would let it through under its parent's rule.
// `with_dri` makes /dev/dri such a folder too.
// A last name of "*" stands for whichever guarded nodes are in that folder.
std::vector<std::string> NodePaths(const std::string& mountinfo, bool with_dri = false);

struct HostNode {
  std::string path;
  dev_t number;
  mode_t mode;
  uid_t user;
  gid_t group;
  std::string root{};  // on the host it is at root + path
  // O_PATH, for a node that only another mount namespace has.
  std::shared_ptr<const UniqueFd> held{};

  [[nodiscard]] std::string source() const {
    return held ? "/proc/self/fd/" + std::to_string(held->get()) : root + path;
  }

  RDMASHIM_FIELDS(path, number, mode, user, group, root)
};

// The RDMA and NVIDIA nodes in /dev, sorted by folder and name, and then those that are only in the
// /dev of NvidiaDriverRoot.
std::vector<HostNode> HostNodes();

// Drivers that give RDMA or GPU memory by commands that no broker reads.
struct OtherDriver {
  const char* name;  // with which its names in /proc/devices begin
  const char* folder;
  const char* prefix;  // of its nodes' names
};
inline constexpr std::array<OtherDriver, 4> kOtherDrivers = {{{"cxi", "/dev", "cxi"},
                                                              {"hfi1", "/dev", "hfi1_"},
                                                              {"kfd", "/dev", "kfd"},
                                                              {"drm", "/dev/dri", ""}}};

std::vector<HostNode> NodesOf(const OtherDriver& driver);
// HostNodes, and those of all these.
std::vector<HostNode> AllNodes();
// The same, but with the IMEX channels that the process's own mounts show. Slurm makes a job's
// channel there, and nowhere else. No user must have had a say in those mounts.
std::vector<HostNode> AllNodesFor(pid_t process);

}  // namespace rdmashim::host
