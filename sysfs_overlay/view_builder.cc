#include "sysfs_overlay/view_builder.h"

#include <net/if.h>
#include <net/if_arp.h>

#include <algorithm>
#include <set>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "host/pci.h"

namespace rdmashim::sysfs {
namespace {

// Links to a PCI function that are not named after it.
constexpr auto kFunctionAliases = std::to_array<std::string_view>(
    {"virtfn0", "physfn", "dep_link", "physical_node", "physical_node1", "supplier", "consumer"});

// A program can reach such an interface with sockets, so it stays, whatever else its NIC does.
bool IsEthernetInUse(const std::string& netdev) {
  unsigned flags = 0;
  return ReadAttribute(netdev + "/type") == absl::StrCat(ARPHRD_ETHER) &&
         absl::SimpleHexAtoi(ReadAttribute(netdev + "/flags"), &flags) && (flags & IFF_UP) != 0;
}

class Builder {
 public:
  Builder(const Selection& selection, std::vector<std::string>& warnings)
      : selection_(selection), warnings_(warnings) {}

  std::vector<std::byte> Build() {
    for (const std::string& name : selection_.node_names) head_.names.Add(name);
    head_.names.Add(NameFilter::kDeviceNumber);
    for (const std::string& path : selection_.hidden_paths) Hide(path);
    if (selection_.devices) {
      head_.names.Add(kRdmaClasses[0]);
      for (const std::string_view name : kRdmaClasses) SortClass(std::string(name));
      HideNics();
    }
    for (const std::string& function : selection_.hidden_functions) {
      if (!IsNeeded(function)) HideFunction(function);
    }
    return Flatten();
  }

 private:
  void Hide(const std::string& path) {
    hidden_.insert(path);
    head_.names.Add(BaseName(path));
  }

  void SortClass(const std::string& name) {
    const std::string folder = absl::StrCat(selection_.root, "/class/", name, "/");
    const bool ibdevs = name == kRdmaClasses[0];
    for (const std::string& entry : ListFolder(folder)) {
      if (entry == "abi_version") continue;
      // A granted device's name counts too, as one that comes later is likely to be named alike.
      head_.names.Add(entry);
      const std::string device = ibdevs ? entry : ReadAttribute(folder + entry + "/ibdev");
      const bool granted = std::ranges::count(*selection_.devices, device) != 0;
      const std::string path = Canonical(folder + entry);
      if (path.empty()) {
        if (granted) {
          warnings_.push_back(absl::StrCat(folder, entry, " leads nowhere, so programs will not ",
                                           "find it; check the host's driver"));
        }
        Hide(folder + entry);
      } else if (granted) {
        if (!ibdevs) kept_.insert(path);
        // A device in another network namespace has only its node here. The folder that it will
        // get if it is moved here counts too, so that what holds it is not hidden.
        Keep(ibdevs ? path : absl::StrCat(ParentOf(ParentOf(path)), "/infiniband/", device));
      } else {
        dropped_.insert(path);
      }
    }
  }

  // A granted device, and the functions that libraries look for beside it.
  void Keep(const std::string& ibdev) {
    if (!kept_.insert(ibdev).second) return;

    const std::string function = host::PciFunctionOf(ibdev);
    if (function.empty()) return;
    // NCCL looks a second port or a VF up under PCI function 0, and by default under device 00, so
    // those stay visible.
    const std::string slot = function.substr(0, function.size() - 1);
    const std::string bus = function.substr(0, function.size() - 4);
    needed_.insert({function, slot + "0", bus + "00.0", Canonical(function + "/physfn")});
  }

  [[nodiscard]] bool IsNeeded(const std::string& function) const {
    return std::ranges::any_of(needed_, [&](const auto& one) { return IsWithin(one, function); });
  }

  void HideNics() {
    std::set<std::string> functions;
    for (const std::string& path : dropped_) {
      functions.insert(host::PciFunctionOf(path));
      // The kernel removes a class's folder with its last device.
      const std::string parent = ParentOf(path);
      const bool may_fill = selection_.expects_more && host::PciFunctionOf(path).empty();
      if (!may_fill &&
          std::ranges::none_of(kept_, [&](const auto& one) { return IsWithin(one, parent); })) {
        Hide(parent);
      }
    }
    functions.erase("");
    for (const std::string& function : functions) {
      const bool shared =
          std::ranges::any_of(kept_, [&](const auto& one) { return IsWithin(one, function); });
      if (!shared && !HideNetdevs(function) && !IsNeeded(function)) HideFunction(function);
    }
  }

  // Returns whether any remains.
  bool HideNetdevs(const std::string& function) {
    bool remains = false;
    for (const std::string& name : ListSubfolders(function + "/net")) {
      const std::string netdev = absl::StrCat(function, "/net/", name);
      if (IsEthernetInUse(netdev)) {
        remains = true;
      } else {
        Hide(netdev);
        head_.names.Add("lower_" + name);
        head_.names.Add("upper_" + name);
      }
    }
    return remains;
  }

  void HideFunction(const std::string& function) {
    Hide(function);
    for (const std::string_view alias : kFunctionAliases) head_.names.Add(alias);
    // /sys/class and /sys/bus link to the devices inside it, such as a sensor or a clock, by their
    // own names. Functions of one model have the same kinds.
    const std::string model =
        ReadAttribute(function + "/vendor") + ReadAttribute(function + "/device");
    if (!models_.insert(model).second) return;
    for (const std::string& name : ListSubfolders(function)) {
      const std::string inner = absl::StrCat(function, "/", name);
      if (AddIfDevice(inner)) continue;
      for (const std::string& member : ListSubfolders(inner)) {
        AddIfDevice(absl::StrCat(inner, "/", member));
      }
    }
  }

  bool AddIfDevice(const std::string& folder) {
    const bool device = InodeOf(folder + "/uevent") != 0;
    if (device) head_.names.Add(BaseName(folder));
    return device;
  }

  std::vector<std::byte> Flatten() {
    const std::string top = selection_.root + "/devices/";
    std::vector<uint64_t> inodes;
    for (const auto* folders : {&kept_, &dropped_}) {
      std::ranges::transform(*folders, std::back_inserter(inodes), InodeOf);
    }
    std::string hidden;
    for (const std::string& path : hidden_) hidden.append(path).push_back('\0');
    const std::vector<GidRange> gids = selection_.gids.value_or(std::vector<GidRange>{});
    head_.lists_devices = selection_.devices.has_value();
    head_.sets_gid = selection_.sets_gid;
    head_.is_one_rank = selection_.is_one_rank;
    selection_.spare_folders.copy(head_.spare_folders.data(), head_.spare_folders.size() - 1);
    head_.lists_gids = selection_.gids.has_value();
    if (head_.lists_devices) {
      head_.watched_inodes = {InodeOf(selection_.root + "/class/infiniband"),
                              InodeOf(selection_.root + "/devices/virtual/infiniband")};
    }
    head_.kept_inodes = static_cast<uint32_t>(kept_.size());
    head_.dropped_inodes = static_cast<uint32_t>(dropped_.size());
    head_.gid_ranges = static_cast<uint32_t>(gids.size());
    head_.top_bytes = static_cast<uint32_t>(top.size());
    head_.hidden_bytes = static_cast<uint32_t>(hidden.size());

    std::vector<std::byte> bytes;
    for (const std::span<const std::byte> part :
         {std::as_bytes(std::span(&head_, 1)), std::as_bytes(std::span(inodes)),
          std::as_bytes(std::span(gids)), std::as_bytes(std::span(top)),
          std::as_bytes(std::span(hidden))}) {
      bytes.insert(bytes.end(), part.begin(), part.end());
    }
    return bytes;
  }

  const Selection& selection_;
  std::vector<std::string>& warnings_;
  View head_{};

  std::set<std::string> kept_;     // folders of granted devices and their nodes
  std::set<std::string> dropped_;  // and of the others
  std::set<std::string> needed_;   // PCI functions
  std::set<std::string> hidden_;
  std::set<std::string> models_;
};

}  // namespace

BuiltView::BuiltView(const Selection& selection) { bytes_ = Builder(selection, warnings_).Build(); }

}  // namespace rdmashim::sysfs
