// The edited copy of a container's bundle. The engine's own is left as it is.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "broker/stages/config.h"
#include "host/nodes.h"
#include "oci/spec.h"

namespace rdmashim::host {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HostNode, path, number, mode, user, group, root)
}
namespace rdmashim::protocol {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NodePattern, value, mask)
}

namespace rdmashim::oci {

// What the edits depend on. For a pod's container, the pod's broker works it out.
struct BundlePlan {
  static BundlePlan For(const broker::Config& config);

  std::vector<protocol::NodePattern> guarded;
  std::vector<host::HostNode> shown;
  std::vector<std::string> hidden_folders;
  std::string command{};  // rdmashim-runtime, of the broker's build
  std::string shim{};     // of that build
  std::string installed_shim{};
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BundlePlan, guarded, shown, hidden_folders, command, shim,
                                   installed_shim)

// The copy of the shim in a state folder, which an upgrade does not touch.
inline std::string ShimIn(const std::string& folder) { return folder + "/librdmashim.so"; }

// The device cgroup rules of the engine's own spec.
inline std::string DeviceRulesIn(const std::string& folder) { return folder + "/rules.json"; }

// A container without devices gets no shim, so its image need not be able to load one.
absl::Status WriteBundle(const std::string& folder, const BundlePlan& plan, bool with_shim,
                         OciSpec& spec);

}  // namespace rdmashim::oci
