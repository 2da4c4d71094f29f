// The host's NVIDIA GPUs and NVSwitches.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rdmashim::sysfs {

struct Gpu {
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

// Canonical folders. This scans every PCI function.
std::vector<std::string> ScanNvSwitches(const std::string& root = "/sys");

}  // namespace rdmashim::sysfs
