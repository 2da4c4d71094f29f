#include "tests/support/sysfs_tree.h"

#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/files.h"

namespace rdmashim::test {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;
using absl::StrFormat;

void Put(const fs::path& file, const std::string& line) {
  fs::create_directories(file.parent_path());
  std::ofstream(file) << line << "\n";
}

void Link(const fs::path& link, const fs::path& target) {
  fs::create_directories(target);
  fs::create_directories(link.parent_path());
  std::error_code exists;
  fs::create_symlink(target.lexically_relative(link.parent_path()), link, exists);
}

std::string AttributeOf(const std::string& tag, const std::string& name) {
  const size_t found = tag.find(name + "=\"");
  if (found == std::string::npos) return "";
  const size_t start = found + name.size() + 2;
  return tag.substr(start, tag.find('"', start) - start);
}

}  // namespace

SysfsTree::SysfsTree(std::string top) : top_(std::move(top)) {
  Put(top_ + "/proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Kernel Module  580.142");
}

std::string SysfsTree::AddHostBridge(const std::string& bus) {
  return StrCat(sys(), "/devices/pci", bus);
}

void SysfsTree::AddBus(const std::string& function) {
  const std::string address = BaseName(function);
  const std::string bus = address.substr(0, address.rfind(':'));
  Link(sys() + "/class/pci_bus/" + bus, StrCat(ParentOf(function), "/pci_bus/", bus));
}

std::string SysfsTree::AddFunction(const std::string& parent, const std::string& address, int numa,
                                   const std::string& ids, const std::string& driver) {
  std::string function = StrCat(parent, "/", address);
  const std::vector<std::string> id = absl::StrSplit(ids, ' ');
  Put(function + "/class", id[0]);
  Put(function + "/vendor", id[1]);
  Put(function + "/device", id[2]);
  Put(function + "/numa_node", StrCat(numa));
  Put(function + "/config", ids);
  Link(function + "/subsystem", sys() + "/bus/pci");
  Link(function + "/driver", sys() + "/bus/pci/drivers/" + driver);
  Link(StrCat(sys(), "/bus/pci/drivers/", driver, "/", address), function);
  Link(sys() + "/bus/pci/devices/" + address, function);
  AddBus(function);
  return function;
}

std::string SysfsTree::AddBridge(const std::string& parent, const std::string& address, int numa) {
  return AddFunction(parent, address, numa, "0x060400 0x1000 0xc030", "pcieport");
}

std::string SysfsTree::AddGpu(const std::string& parent, const std::string& address, int numa) {
  Put(StrCat(top_, "/proc/driver/nvidia/gpus/", address, "/information"),
      StrCat("Model: \t\t Made-up\nDevice Minor: \t ", gpus_++));
  return AddFunction(parent, address, numa, "0x030200 0x10de 0x2330", "nvidia");
}

std::string SysfsTree::AddNvSwitch(const std::string& parent, const std::string& address,
                                   int numa) {
  return AddFunction(parent, address, numa, "0x068000 0x10de 0x22a3", "nvidia-nvswitch");
}

std::string SysfsTree::AddNic(const std::string& parent, const std::string& address, int numa) {
  std::string function = AddFunction(parent, address, numa, "0x020700 0x15b3 0x1021", "mlx5_core");
  AddClassDevice(function, StrCat("hwmon", nics_), "hwmon");
  AddRdma(function);
  return function;
}

std::string SysfsTree::AddClassDevice(const std::string& function, const std::string& name,
                                      const std::string& kind) {
  std::string folder = StrCat(function, "/", kind, "/", name);
  Put(folder + "/uevent", "NAME=" + name);
  Link(folder + "/device", function);
  Link(folder + "/subsystem", sys() + "/class/" + kind);
  Link(StrCat(sys(), "/class/", kind, "/", name), folder);
  return folder;
}

std::string SysfsTree::GuidOf(int device) { return StrFormat("b83f:d203:00aa:%04x", device); }

void SysfsTree::AddRdma(const std::string& function) {
  const int number = nics_++;
  const std::string name = StrCat("mlx5_", number);
  const std::string device = AddClassDevice(function, name, "infiniband");
  Put(device + "/node_guid", GuidOf(number));
  Put(device + "/ports/1/link_layer", "InfiniBand");
  const std::string node = AddClassDevice(function, StrCat("uverbs", number), "infiniband_verbs");
  Put(node + "/ibdev", name);
  Put(node + "/dev", StrCat("231:", 200 + number));
  Link(StrCat(sys(), "/dev/char/231:", 200 + number), node);
  const std::string netdev = AddClassDevice(function, StrCat("ib", number), "net");
  Put(netdev + "/type", "32");
  Put(netdev + "/flags", "0x1003");
  Put(netdev + "/address", GuidOf(number));
}

void SysfsTree::CompleteCapture() {
  for (const std::string& address : ListFolder(sys() + "/bus/pci/devices")) {
    const std::string function = Canonical(sys() + "/bus/pci/devices/" + address);
    if (function.empty()) continue;
    AddBus(function);
    Link(function + "/subsystem", sys() + "/bus/pci");
    for (const std::string& node : ListFolder(function + "/infiniband_verbs")) {
      Link(sys() + "/class/infiniband_verbs/" + node, StrCat(function, "/infiniband_verbs/", node));
    }
  }
}

void SysfsTree::AddTrainingHost() {
  int bus = 0;
  const auto at = [](int number, int slot) { return StrFormat("0000:%02x:%02x.0", number, slot); };
  std::string first_nic;
  for (int top = 0; top < 4; ++top) {
    const int numa = top / 2;
    const std::string host = AddHostBridge(StrFormat("0000:%02x", bus = top * 0x40));
    const std::string root_port = AddBridge(host, at(bus, 1), numa);
    const std::string upper = AddBridge(root_port, at(++bus, 0), numa);
    const int upper_bus = ++bus;
    for (int side = 0; side < 2; ++side) {
      const std::string leaf =
          AddBridge(AddBridge(upper, at(upper_bus, side), numa), at(++bus, 0), numa);
      const int leaf_bus = ++bus;
      AddGpu(AddBridge(leaf, at(leaf_bus, 0), numa), at(++bus, 0), numa);
      const std::string nic = AddNic(AddBridge(leaf, at(leaf_bus, 1), numa), at(++bus, 0), numa);
      if (first_nic.empty()) first_nic = nic;
    }
    if (top % 2 == 0) AddNvSwitch(AddBridge(host, at(top * 0x40, 2), numa), at(++bus, 0), numa);
  }
  int index = 0;
  for (const char* end : {"00.2", "01.3"}) {
    const std::string address = BaseName(first_nic).substr(0, 8) + end;
    const std::string function = AddNic(ParentOf(first_nic), address, 0);
    Link(function + "/physfn", first_nic);
    Link(StrCat(first_nic, "/virtfn", index++), function);
  }
}

void SysfsTree::AddIrregularHost() {
  std::string bridge = AddHostBridge("0000:00");
  for (int bus = 0; bus < 8; ++bus) bridge = AddBridge(bridge, StrFormat("0000:%02x:00.0", bus), 0);
  AddNic(AddBridge(bridge, "0000:08:00.0", 0), "0000:09:00.0", 0);
  AddGpu(AddBridge(bridge, "0000:08:01.0", 0), "0000:0a:00.0", 0);

  const std::string far = AddHostBridge("0000:80");
  const std::string eth0 =
      AddClassDevice(AddNic(AddBridge(far, "0000:80:01.0", 1), "0000:82:00.0", 1), "eth0", "net");
  Put(eth0 + "/type", "1");
  Put(eth0 + "/flags", "0x1003");

  const std::string vmd = AddBridge(far, "0000:80:05.5", 1);
  for (const int bus : {1, 2}) {
    AddNic(AddBridge(vmd, StrFormat("10000:00:%02x.0", bus), 1), StrFormat("10000:%02x:00.0", bus),
           1);
  }
  AddClassDevice(sys() + "/devices/virtual", "scif0", "infiniband");
}

void SysfsTree::AddCloudHost() {
  for (int number = 1; number <= 4; ++number) {
    const std::string gpu = StrFormat("%04x:00", number);
    const std::string nic = StrFormat("%04x:00", 0x100 + number);
    AddGpu(AddHostBridge(gpu), gpu + ":00.0", number / 3);
    AddNic(AddHostBridge(nic), nic + ":00.0", number / 3);
  }
}

void SysfsTree::AddFromXml(const std::string& xml) {
  std::vector<std::string> open;  // for each open element, the function that it stands in
  int numa = 0;
  for (const absl::string_view piece : absl::StrSplit(xml, '<')) {
    const std::string tag(piece.substr(0, piece.find('>')));
    if (tag == "/pci" || tag == "/object") open.pop_back();
    if (tag.starts_with("cpu ")) numa = std::stoi(AttributeOf(tag, "numaid"));
    if (!tag.starts_with("pci ") && !tag.starts_with("object ")) continue;

    std::string folder = open.empty() ? "" : open.back();
    if (const std::string address = AttributeOf(tag, "busid"); !address.empty()) {
      const std::string kind = tag.starts_with("pci ") ? AttributeOf(tag, " class").substr(2, 4)
                                                       : AttributeOf(tag, "pci_type").substr(0, 4);
      if (folder.empty()) folder = AddHostBridge(address.substr(0, address.rfind(':')));
      const auto add = kind == "0302"           ? &SysfsTree::AddGpu
                       : kind == "0680"         ? &SysfsTree::AddNvSwitch
                       : kind.starts_with("02") ? &SysfsTree::AddNic
                                                : &SysfsTree::AddBridge;
      folder = (this->*add)(folder, address, numa);
    }
    if (!tag.ends_with('/')) open.push_back(folder);
  }
}

}  // namespace rdmashim::test
