#include "sysfs_overlay/host.h"

#include <sys/sysmacros.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace rdmashim::sysfs {
namespace {

namespace fs = std::filesystem;

std::optional<dev_t> ReadDeviceNumber(const std::string& path) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(ReadAttribute(path), ':');
  unsigned major_number = 0;
  unsigned minor_number = 0;
  if (!absl::SimpleAtoi(parts.first, &major_number) ||
      !absl::SimpleAtoi(parts.second, &minor_number)) {
    return std::nullopt;
  }
  return makedev(major_number, minor_number);
}

uint64_t ReadGuid(const std::string& path) {
  std::string digits = ReadAttribute(path);
  std::erase(digits, ':');
  uint64_t guid = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), guid, 16);
  return guid;
}

// The nearest PCI function above the device: a subfunction's parent is not one itself.
std::string PciAddress(const fs::path& device) {
  std::error_code error;
  for (fs::path at = fs::canonical(device / "device", error); at.has_relative_path();
       at = at.parent_path()) {
    if (fs::read_symlink(at / "subsystem", error).filename() == "pci") return at.filename();
  }
  return "";
}

}  // namespace

std::string ReadAttribute(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

std::vector<RdmaDevice> ListRdmaDevices(const std::string& root) {
  std::vector<RdmaDevice> devices;
  std::error_code error;
  for (fs::directory_iterator it(root + "/class/infiniband_verbs", error), end; it != end;
       it.increment(error)) {
    const std::string name = ReadAttribute(it->path() / "ibdev");
    const std::optional<dev_t> number = ReadDeviceNumber(it->path() / "dev");
    if (name.empty() || !number) continue;
    const fs::path device = fs::path(root) / "class/infiniband" / name;
    devices.push_back({.name = name,
                       .node = it->path().filename(),
                       .number = *number,
                       .guid = ReadGuid(device / "node_guid"),
                       .pci_address = PciAddress(device),
                       .folder = device,
                       .iwarp = ReadAttribute(device / "node_type").ends_with("RNIC")});
  }
  std::ranges::sort(devices, {}, &RdmaDevice::name);
  return devices;
}

std::optional<dev_t> CmNodeNumber(const std::string& root) {
  return ReadDeviceNumber(root + "/class/misc/rdma_cm/dev");
}

}  // namespace rdmashim::sysfs
