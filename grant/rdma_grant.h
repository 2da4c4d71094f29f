// Which of the host's RDMA devices the sandbox may use.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "host/rdma_devices.h"

namespace rdmashim::grant {

struct GrantedDevice : host::RdmaDevice {
  bool granted = false;
};

class RdmaGrant {
 public:
  using Patterns = std::vector<std::string>;

  // A device is granted if each list has a name, glob or PCI address that matches it. Lists are
  // matched now, so renaming a device later gains nothing. With no list at all, every device is
  // granted, also those that appear later.
  // `nodes` is one more list, of node numbers.
  explicit RdmaGrant(const std::vector<Patterns>& lists, std::string sysfs = "/sys",
                     const std::optional<std::vector<dev_t>>& nodes = std::nullopt);

  // One message for each pattern that matches no device.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  [[nodiscard]] bool restricted() const { return restricted_; }
  [[nodiscard]] bool empty() const {
    return restricted_ && std::ranges::none_of(initial_, &GrantedDevice::granted);
  }

  // The host's devices when the sandbox began, and at present.
  [[nodiscard]] const std::vector<GrantedDevice>& initial() const { return initial_; }
  [[nodiscard]] std::vector<GrantedDevice> Present() const;

  [[nodiscard]] std::optional<GrantedDevice> Find(dev_t number) const;

  [[nodiscard]] bool GrantsName(const std::string& name) const;

  // rdma_cm names devices by GUID. One that a hidden device shares does not count as granted.
  [[nodiscard]] GrantedDevice FindByGuid(uint64_t guid) const;

 private:
  [[nodiscard]] GrantedDevice Judge(const host::RdmaDevice& device) const;
  std::string sysfs_;
  bool restricted_;
  std::vector<GrantedDevice> initial_;
  std::vector<std::string> warnings_;
};

}  // namespace rdmashim::grant
