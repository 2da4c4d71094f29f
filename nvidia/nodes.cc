#include "nvidia/nodes.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "nvidia/abi.h"

namespace rdmashim::nvidia {
namespace {

struct NodeRow {
  const char* major;  // its name in /proc/devices
  int minor;          // -1: any that no earlier row has
  const char* path;   // below /dev; # stands for the minor
  NodeKind kind;
};

// Stands for kNvidiaMajor, whose name in /proc/devices differs between driver versions.
constexpr const char* kFixedMajor = "nvidia";

constexpr auto kNodes = std::to_array<NodeRow>({
    {kFixedMajor, kControlMinor, "nvidiactl", NodeKind::kShared},
    {kFixedMajor, kModesetMinor, "nvidia-modeset", NodeKind::kModeset},
    {kFixedMajor, -1, "nvidia#", NodeKind::kGpu},
    {"nvidia-uvm", 0, "nvidia-uvm", NodeKind::kShared},
    {"nvidia-uvm", 1, "nvidia-uvm-tools", NodeKind::kShared},
    {"nvidia-nvlink", 0, "nvidia-nvlink", NodeKind::kShared},
    {"nvidia-nvswitch", 255, "nvidia-nvswitchctl", NodeKind::kShared},
    {"nvidia-nvswitch", -1, "nvidia-nvswitch#", NodeKind::kShared},
    {"nvidia-caps", -1, "nvidia-caps/nvidia-cap#", NodeKind::kCapability},
    {"nvidia-caps-imex-channels", -1, "nvidia-caps-imex-channels/channel#", NodeKind::kImexChannel},
    {"nvidia-fs", -1, "nvidia-fs#", NodeKind::kStorage},
    {"gdrdrv", 0, "gdrdrv", NodeKind::kGdrcopy},
});

std::string PathOf(const NodeRow& row, unsigned minor_number) {
  return "/dev/" + absl::StrReplaceAll(row.path, {{"#", absl::StrCat(minor_number)}});
}

}  // namespace

std::vector<Major> NvidiaMajors(const std::string& devices) {
  std::vector<Major> majors = {{kNvidiaMajor, kFixedMajor}};
  for (const auto& [number, name] : ParseDeviceList(devices)) {
    if (number != kNvidiaMajor && std::ranges::count(kNodes, name, &NodeRow::major) != 0)
      majors.push_back({number, name});
  }
  return majors;
}

std::optional<Node> FindNode(const std::vector<Major>& majors, dev_t number) {
  const auto found = std::ranges::find(majors, major(number), &Major::number);
  if (found == majors.end()) return std::nullopt;
  for (const NodeRow& row : kNodes) {
    if (found->name == row.major &&
        (row.minor < 0 || row.minor == static_cast<int>(minor(number)))) {
      return Node{row.kind, minor(number), PathOf(row, minor(number))};
    }
  }
  return std::nullopt;
}

std::vector<std::string> NodeNames() {
  std::vector<std::string> names;
  for (const NodeRow& row : kNodes) {
    const std::string path = PathOf(row, 0);
    names.push_back(path.substr(path.rfind('/') + 1));
  }
  return names;
}

}  // namespace rdmashim::nvidia
