// The host's NVIDIA GPUs and NVSwitches.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/path.h"
#include "nvidia/abi.h"
#include "nvidia/nodes.h"
#include "nvidia/rows.h"

namespace rdmashim::host {

struct Gpu {
  // Needs `minor`.
  [[nodiscard]] dev_t node_number() const { return makedev(nvidia::kNvidiaMajor, *minor); }

  unsigned index = 0;  // in the order of the PCI addresses, as nvidia-smi counts on the host
  std::string pci_address;
  std::string function;  // its canonical folder; empty if /sys lacks it

  // Only from a loaded driver.
  std::string uuid{};
  std::string model{};
  std::optional<unsigned> minor{};  // of /dev/nvidiaN
};

// Those that the driver has, from /proc/driver/nvidia/gpus beside `root`. Where that is
// masked, the nodes in /dev.
std::vector<Gpu> ListGpus(const std::string& root = "/sys");

// The same if there are any; otherwise whatever a scan of every PCI function finds.
std::vector<Gpu> ScanGpus(const std::string& root = "/sys");

// Such as "580.142". Empty if no driver says.
std::string NvidiaDriverVersion(const std::string& root = "/sys");

// Whether the driver is sure to serve a client only on the file that made it. Its registry can have
// it go by the caller's user or pid instead.
bool TiesClientsToFiles(const std::string& root = "/sys");

// Whether a user without CAP_SYS_ADMIN may map another device's registers into a GPU.
bool AllowsPeerMappings(const std::string& root = "/sys");

// An object that is made with one of /dev/nvidia-caps keeps an fd number of its maker. These
// versions close that number in whichever process last closes the object's file, which may be the
// broker.
bool ClosesStrangeFds(const std::string& version);

// Whether the tables have been checked against this version.
bool IsKnownDriver(const std::string& version);

// The branch of the tables that is nearest to this version.
unsigned NearestKnownBranch(const std::string& version);

std::optional<nvidia::Node> FindNvidiaNode(dev_t number);

// What /dev/nvidia-caps/nvidia-capN stands for, such as "gpu0/gi1/access". Empty if it is not
// MIG's.
std::string MigCapabilityName(unsigned minor);

// Canonical folders. This scans every PCI function.
std::vector<std::string> ScanNvSwitches(const std::string& root = "/sys");

}  // namespace rdmashim::host
