// Which of the host's RDMA devices the sandbox may use.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "sysfs_overlay/host.h"

namespace rdmashim::broker {

class Grant {
 public:
  using Patterns = std::vector<std::string>;

  // A device is granted if each list has a name, glob or PCI address that matches it. Lists are
  // matched now, so renaming a device later gains nothing. With no list at all, every device is
  // granted, also those that appear later.
  explicit Grant(const std::vector<Patterns>& lists, std::string sysfs = "/sys");

  // One message for each pattern that matches no device.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  [[nodiscard]] bool restricted() const { return granted_.has_value(); }

  // The granted device that has this node number at present.
  [[nodiscard]] std::optional<sysfs::RdmaDevice> Find(dev_t number) const;

  // Whether this is rdma_cm's node, and there is a device to use it with.
  [[nodiscard]] bool IsCmNode(dev_t number) const;

  // rdma_cm names devices by GUID. One that a hidden device shares does not count as granted.
  [[nodiscard]] bool HasGuid(uint64_t guid) const;

 private:
  std::string sysfs_;
  std::optional<std::vector<sysfs::RdmaDevice>> granted_;
  std::vector<sysfs::RdmaDevice> hidden_;
  std::vector<std::string> warnings_;
};

}  // namespace rdmashim::broker
