#include "host/rdma_devices.h"

#include <sys/sysmacros.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "host/pci.h"

namespace rdmashim::host {
namespace {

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

}  // namespace

std::optional<RdmaDevice> ReadRdmaDevice(const std::string& node, const std::string& root) {
  const std::string folder = absl::StrCat(root, "/class/infiniband_verbs/", node);
  const std::string name = ReadAttribute(folder + "/ibdev");
  const std::optional<dev_t> number = ReadDeviceNumber(folder + "/dev");
  if (name.empty() || !number) return std::nullopt;
  const std::string device = absl::StrCat(root, "/class/infiniband/", name);
  // In exclusive mode the device may be in another network namespace, while its node is in all.
  std::string function = PciFunctionOf(Canonical(folder));
  if (function.empty()) function = PciFunctionOf(Canonical(device + "/device"));
  return RdmaDevice{.name = name,
                    .node = node,
                    .number = *number,
                    .guid = ReadGuid(device + "/node_guid"),
                    .pci_address = BaseName(function),
                    .function = function,
                    .folder = device,
                    .iwarp = ReadAttribute(device + "/node_type").ends_with("RNIC"),
                    .inode = InodeOf(device)};
}

std::vector<RdmaDevice> ListRdmaDevices(const std::string& root) {
  std::vector<RdmaDevice> devices;
  for (const std::string& node : ListFolder(root + "/class/infiniband_verbs")) {
    if (std::optional<RdmaDevice> device = ReadRdmaDevice(node, root)) {
      devices.push_back(*std::move(device));
    }
  }
  std::ranges::sort(devices, {}, &RdmaDevice::name);
  return devices;
}

RdmaDevice AsNamedNow(const RdmaDevice& device) {
  if (IsUnchanged(device)) return device;
  for (const RdmaDevice& present : ListRdmaDevices()) {
    if (present.inode == device.inode) return present;
  }
  return device;
}

bool IsUnchanged(const RdmaDevice& device) { return InodeOf(device.folder) == device.inode; }

std::string DeviceOfFolder(uint64_t inode, const std::string& root) {
  for (const std::string kind : {"", "_verbs", "_mad"}) {
    const std::string folder = absl::StrCat(root, "/class/infiniband", kind, "/");
    for (const std::string& name : ListFolder(folder)) {
      if (InodeOf(folder + name) != inode) continue;
      return kind.empty() ? name : ReadAttribute(folder + name + "/ibdev");
    }
  }
  return "";
}

std::optional<dev_t> CmNodeNumber(const std::string& root) {
  return ReadDeviceNumber(root + "/class/misc/rdma_cm/dev");
}

std::vector<std::string> RdmaFolders(const std::string& root) {
  std::set<std::string> folders;
  for (const std::string& name : ListFolder(root + "/class/infiniband")) {
    const std::string path = Canonical(absl::StrCat(root, "/class/infiniband/", name));
    const std::string function = PciFunctionOf(path);
    folders.insert(function.empty() ? ParentOf(path) : function);
  }
  folders.erase("");
  return {folders.begin(), folders.end()};
}

}  // namespace rdmashim::host
