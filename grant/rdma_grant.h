// Which of the host's RDMA devices the sandbox may use.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "host/rdma_devices.h"
#include "policy/layers.h"

namespace rdmashim::grant {

struct GrantedDevice : host::RdmaDevice {
  // Whether every layer allows it, those in audit mode too.
  [[nodiscard]] bool granted() const { return refused_by == 0; }

  policy::LayerSet refused_by = 0;
  bool hidden = false;  // one of those enforces
};

// The layers' lists are matched against the devices that the host has at the start. That hardware
// then keeps its verdict, under whatever name or number it has later: a driver that restarts can
// give one tenant's name to another's NIC. Hardware that appears later is matched then.
//
// Thread-safe.
class RdmaGrant {
 public:
  // A container has only the devices whose numbers were in `nodes` at the start.
  explicit RdmaGrant(policy::Layers layers, std::string sysfs = "/sys",
                     const std::optional<std::vector<dev_t>>& nodes = std::nullopt);
  // Regrants a running sandbox under new layers, which are matched against the devices at its
  // start.
  RdmaGrant(policy::Layers layers, const RdmaGrant& earlier);

  // One message for each pattern that matches no device.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  // Whether any device could be refused, and whether any could be hidden.
  [[nodiscard]] bool restricted() const;
  [[nodiscard]] bool hides() const;
  [[nodiscard]] bool HidesAll() const;
  // Whether a list could match a device that the host did not have at the start.
  [[nodiscard]] bool ExpectsMore() const { return expects_more_; }

  // The host's devices when the sandbox began, and at present.
  [[nodiscard]] const std::vector<GrantedDevice>& initial() const { return initial_; }
  [[nodiscard]] std::vector<GrantedDevice> Present() const;
  // Those of `initial` that are not hidden.
  [[nodiscard]] std::vector<host::RdmaDevice> ShownDevices() const {
    std::vector<host::RdmaDevice> shown;
    for (const GrantedDevice& device : initial_) {
      if (!device.hidden) shown.push_back(device);
    }
    return shown;
  }

  [[nodiscard]] GrantedDevice Judge(const host::RdmaDevice& device) const;
  [[nodiscard]] std::optional<GrantedDevice> Find(dev_t number) const;
  [[nodiscard]] bool ShowsName(const std::string& name) const;
  // `inode` is that of a folder in one of /sys/class/infiniband*.
  [[nodiscard]] bool ShowsFolder(uint64_t inode) const;
  // Finds a device by its GUID, as rdma_cm names it. The kernel's index tells apart those that
  // share one.
  [[nodiscard]] GrantedDevice FindByGuid(uint64_t guid, uint32_t index) const;
  // What that has found before, without a look at /sys. The device may have been renamed since.
  [[nodiscard]] std::optional<GrantedDevice> LastKnown(uint32_t index) const;

 private:
  // FindByGuid's cache. The kernel does not reuse an index.
  struct ByIndex {
    Mutex<LockRank::kDeviceCache> mutex;
    std::map<uint32_t, GrantedDevice> devices ABSL_GUARDED_BY(mutex);
  };

  [[nodiscard]] GrantedDevice With(const host::RdmaDevice& device, policy::LayerSet refused) const;
  [[nodiscard]] policy::LayerSet Match(const host::RdmaDevice& device) const;
  void CheckPatterns();

  policy::Layers layers_;
  std::string sysfs_;
  bool is_container_;
  bool expects_more_ = false;
  std::vector<GrantedDevice> initial_;
  std::vector<std::string> warnings_;
  std::shared_ptr<ByIndex> by_index_ = std::make_shared<ByIndex>();
};

}  // namespace rdmashim::grant
