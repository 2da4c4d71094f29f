// Which of the host's GPUs, and of the NVIDIA driver's other nodes, the sandbox may use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "host/gpus.h"
#include "policy/policy.h"
#include "sysfs_overlay/view_builder.h"

namespace rdmashim::grant {

struct GrantedGpu : host::Gpu {
  // Points into this.
  [[nodiscard]] policy::Need AsNeed() const;

  bool granted = false;
};

struct GpuNode : nvidia::Node {
  [[nodiscard]] bool passed_through() const {
    return kind == nvidia::NodeKind::kStorage || kind == nvidia::NodeKind::kGdrcopy;
  }

  bool granted = false;
  std::optional<policy::Need> need{};  // what opening it asks of the policy
};

class GpuGrant {
 public:
  // `wanted` narrows the policy's list, unless it is empty, and so do the numbers in `nodes`. GPUs
  // are matched now, and one that appears later is not granted.
  GpuGrant(const policy::Policy& policy, const std::vector<std::string>& wanted,
           std::vector<host::Gpu> gpus, const std::string& root = "/sys",
           const std::optional<std::vector<dev_t>>& nodes = std::nullopt);

  [[nodiscard]] const std::vector<GrantedGpu>& gpus() const { return gpus_; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  // Whether the sandbox can come to hold an NVIDIA fd.
  [[nodiscard]] bool reachable() const { return reachable_; }

  [[nodiscard]] const std::string& driver_version() const { return driver_version_; }
  // The branch whose rows apply.
  [[nodiscard]] unsigned driver() const { return host::NearestKnownBranch(driver_version_); }
  [[nodiscard]] absl::Status CheckDriver(const policy::Policy& policy) const;

  // The majors that no sandbox process may open itself, given the text of /proc/devices.
  [[nodiscard]] std::vector<unsigned> GuardedMajors(const policy::Policy& policy,
                                                    const std::string& devices) const;
  [[nodiscard]] std::optional<GpuNode> Find(const policy::Policy& policy, dev_t number) const;

  void Narrow(const policy::Policy& policy, sysfs::Selection& selection) const;

 private:
  [[nodiscard]] bool Any() const;
  [[nodiscard]] std::optional<GpuNode> Judge(const policy::Policy& policy,
                                             const std::optional<nvidia::Node>& found) const;
  [[nodiscard]] bool GrantsCapability(unsigned minor) const;

  std::string root_;
  std::vector<GrantedGpu> gpus_;
  std::vector<std::string> warnings_;
  bool reachable_ = false;
  std::string driver_version_;
};

}  // namespace rdmashim::grant
