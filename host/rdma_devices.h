// What the host's /sys says of its RDMA devices.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace rdmashim::host {

enum class LinkLayer : uint8_t { kUnknown, kInfiniBand, kOther };

struct RdmaDevice {
  std::string name;  // mlx5_0
  std::string node;  // uverbs0
  dev_t number = 0;
  uint64_t guid = 0;        // in host order
  std::string pci_address;  // empty for a software device
  std::string function;     // its canonical folder; likewise
  std::string folder;       // in /sys/class/infiniband
  bool iwarp = false;
  uint64_t inode =
      0;  // of `folder`: a rename keeps it, and a device that is made again gets a new one

  // By port, as Port finds them. A driver registers a new device to change one.
  using KnownLinks = std::array<std::atomic<LinkLayer>, 8>;
  std::shared_ptr<KnownLinks> known_links = std::make_shared<KnownLinks>();
};

std::optional<RdmaDevice> ReadRdmaDevice(const std::string& node, const std::string& root);

// Sorted by name. A device that vanishes meanwhile is left out.
std::vector<RdmaDevice> ListRdmaDevices(const std::string& root = "/sys");

// Whether it has been neither renamed nor removed since it was read.
bool IsUnchanged(const RdmaDevice& device);
// With the name and the folder that it has now, if it has been renamed.
RdmaDevice AsNamedNow(const RdmaDevice& device);
// The name of the device whose own, uverbs or umad folder has this inode; empty if there is none.
std::string DeviceOfFolder(uint64_t inode, const std::string& root);

// The number of /dev/infiniband/rdma_cm, if its module is loaded.
std::optional<dev_t> CmNodeNumber(const std::string& root = "/sys");

// The folders in /sys of every RDMA device, or of its PCI function if it has one.
std::vector<std::string> RdmaFolders(const std::string& root = "/sys");

}  // namespace rdmashim::host
