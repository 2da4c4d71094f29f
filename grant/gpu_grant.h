// Which of the host's GPUs, and of the NVIDIA driver's other nodes, the sandbox may use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "host/gpus.h"
#include "policy/layers.h"
#include "sysfs_overlay/view_builder.h"

namespace rdmashim::grant {

struct GrantedGpu : host::Gpu {
  // The result refers to this object's strings.
  [[nodiscard]] policy::Need AsNeed() const;
  // Whether every layer allows the GPU, those in audit mode too.
  [[nodiscard]] bool granted() const { return refused_by == 0; }

  policy::LayerSet refused_by = 0;
  bool hidden = false;
};

struct GpuNode : nvidia::Node {
  [[nodiscard]] bool passed_through() const {
    return kind == nvidia::NodeKind::kStorage || kind == nvidia::NodeKind::kGdrcopy;
  }

  bool hidden = false;
  std::optional<policy::Need> need{};  // what opening it asks of the policy
};

// gpu.strict's helper runs as the broker's user. Unless the driver ties each client to its file, a
// program could reach that user's other clients through the helper.
inline constexpr const char* kStrictNeedsClientCheck =
    "gpu.strict needs the NVIDIA driver's own check of clients; take RmValidateClientData out "
    "of its NVreg_RegistryDwords, or set gpu.strict = false";

class GpuGrant {
 public:
  // A container has only the GPUs whose numbers are in `nodes`. GPUs are matched now, and one that
  // appears later is not granted: the filter is made for the driver that is loaded at the start.
  GpuGrant(policy::Layers layers, std::vector<host::Gpu> gpus, const std::string& root = "/sys",
           const std::optional<std::vector<dev_t>>& nodes = std::nullopt);

  [[nodiscard]] const std::vector<GrantedGpu>& gpus() const { return gpus_; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  // Whether the sandbox can come to hold an NVIDIA fd.
  [[nodiscard]] bool reachable() const { return reachable_; }

  [[nodiscard]] const std::string& driver_version() const { return driver_version_; }
  // The branch whose rows apply.
  [[nodiscard]] unsigned driver() const { return host::NearestKnownBranch(driver_version_); }
  [[nodiscard]] bool ties_clients_to_files() const { return ties_clients_to_files_; }
  [[nodiscard]] absl::Status CheckDriver() const;

  // The majors that no sandbox process may open itself, given the text of /proc/devices.
  [[nodiscard]] std::vector<unsigned> GuardedMajors(const std::string& devices) const;
  [[nodiscard]] std::optional<GpuNode> Find(dev_t number) const;

  void Narrow(sysfs::Selection& selection) const;

 private:
  [[nodiscard]] std::optional<GpuNode> Judge(const std::optional<nvidia::Node>& found) const;
  [[nodiscard]] bool GrantsCapability(unsigned minor) const;

  policy::Layers layers_;
  std::string root_;
  std::vector<GrantedGpu> gpus_;
  std::vector<std::string> warnings_;
  bool reachable_ = false;
  std::string driver_version_;
  bool ties_clients_to_files_;
};

}  // namespace rdmashim::grant
