#include "host/gpus.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "host/pci.h"

namespace rdmashim::host {
namespace {

// Names that differ in a number, such as PCI addresses, in that number's order.
bool ShorterFirst(const std::string& one, const std::string& other) {
  return one.size() != other.size() ? one.size() < other.size() : one < other;
}

std::string FunctionAt(const std::string& root, const std::string& address) {
  return Canonical(absl::StrCat(root, "/bus/pci/devices/", address));
}

// The addresses of NVIDIA's functions whose class begins like this.
std::vector<std::string> Scan(const std::string& root, std::string_view class_prefix) {
  std::vector<std::string> addresses = ListFolder(root + "/bus/pci/devices");
  std::erase_if(addresses, [&](const std::string& address) {
    const std::string folder = absl::StrCat(root, "/bus/pci/devices/", address);
    return ReadAttribute(folder + "/vendor") != "0x10de" ||
           !ReadAttribute(folder + "/class").starts_with(class_prefix);
  });
  return addresses;
}

std::vector<Gpu> Number(const std::string& root, std::vector<std::string> addresses) {
  std::ranges::sort(addresses, ShorterFirst);
  std::vector<Gpu> gpus;
  gpus.reserve(addresses.size());
  for (const std::string& address : addresses) {
    gpus.push_back({static_cast<unsigned>(gpus.size()), address, FunctionAt(root, address)});
  }
  return gpus;
}

std::vector<Gpu> GpusOfNodes(const std::string& dev) {
  std::vector<Gpu> gpus;
  if (access((dev + "/nvidiactl").c_str(), F_OK) != 0) return gpus;
  std::vector<std::string> names = ListFolder(dev);
  std::ranges::sort(names, ShorterFirst);
  for (absl::string_view name : names) {
    if (unsigned minor = 0;
        absl::ConsumePrefix(&name, "nvidia") && absl::SimpleAtoi(name, &minor)) {
      gpus.push_back({static_cast<unsigned>(gpus.size()), "", "", "", "", minor});
    }
  }
  return gpus;
}

unsigned BranchOf(const std::string& version) {
  return static_cast<unsigned>(strtoul(version.c_str(), nullptr, 10));
}

std::string LowerCaseParameters(const std::string& root) {
  return absl::AsciiStrToLower(
      ReadWholeFile(ParentOf(root) + "/proc/driver/nvidia/params").value_or(""));
}

}  // namespace

std::vector<Gpu> ListGpus(const std::string& root) {
  const std::string folder = ParentOf(root) + "/proc/driver/nvidia/gpus/";
  std::vector<std::string> addresses = ListFolder(folder);
  std::erase_if(addresses, [](const std::string& name) { return !IsPciAddress(name); });
  if (addresses.empty()) return GpusOfNodes(ParentOf(root) + "/dev");
  std::vector<Gpu> gpus = Number(root, addresses);
  for (Gpu& gpu : gpus) {
    std::map<std::string, std::string> fields;
    std::ifstream file(folder + gpu.pci_address + "/information");
    for (std::string line; std::getline(file, line);) {
      const std::pair<std::string, std::string> field =
          absl::StrSplit(line, absl::MaxSplits(':', 1));
      fields[field.first] = std::string(absl::StripAsciiWhitespace(field.second));
    }
    gpu.model = fields["Model"];
    // The driver prints question marks until the GPU has first been opened.
    if (fields["GPU UUID"].find('?') == std::string::npos) gpu.uuid = fields["GPU UUID"];
    if (unsigned minor = 0; absl::SimpleAtoi(fields["Device Minor"], &minor)) gpu.minor = minor;
  }
  return gpus;
}

std::vector<Gpu> ScanGpus(const std::string& root) {
  const std::vector<Gpu> gpus = ListGpus(root);
  return gpus.empty() ? Number(root, Scan(root, "0x030")) : gpus;
}

std::string NvidiaDriverVersion(const std::string& root) {
  // The open and the closed module word the second differently.
  const std::string text = ReadAttribute(root + "/module/nvidia/version") + " " +
                           ReadAttribute(ParentOf(root) + "/proc/driver/nvidia/version");
  for (const absl::string_view word : absl::StrSplit(text, ' ')) {
    if (word.find('.') != word.npos && word.find_first_not_of("0123456789.") == word.npos) {
      return std::string(word);
    }
  }
  return "";
}

bool TiesClientsToFiles(const std::string& root) {
  return !absl::StrContains(LowerCaseParameters(root), "rmvalidateclientdata");
}

bool AllowsPeerMappings(const std::string& root) {
  constexpr std::string_view kKey = "peermappingoverride=";
  const std::string parameters = LowerCaseParameters(root);
  const size_t at = parameters.rfind(kKey);
  return at != std::string::npos && strtoul(&parameters[at + kKey.size()], nullptr, 0) != 0;
}

bool ClosesStrangeFds(const std::string& version) {
  const unsigned branch = BranchOf(version);
  const unsigned release = BranchOf(version.substr(version.find('.') + 1));
  const bool mended =
      branch >= 580 || (branch == 535 && release >= 261) || (branch == 570 && release >= 158);
  return !mended;
}

bool IsKnownDriver(const std::string& version) {
  return BranchOf(version) >= nvidia::kOldestDriver && BranchOf(version) <= nvidia::kNewestDriver;
}

unsigned NearestKnownBranch(const std::string& version) {
  const unsigned branch = BranchOf(version);
  return branch == 0 ? nvidia::kNewestDriver
                     : std::clamp(branch, nvidia::kOldestDriver, nvidia::kNewestDriver);
}

std::optional<nvidia::Node> FindNvidiaNode(dev_t number) {
  // The other majors are read afresh, as nvidia-uvm is often loaded late.
  const std::string devices =
      major(number) == nvidia::kNvidiaMajor ? "" : ReadWholeFile("/proc/devices").value_or("");
  return nvidia::FindNode(nvidia::NvidiaMajors(devices), number);
}

std::string MigCapabilityName(unsigned minor) {
  std::ifstream minors("/proc/driver/nvidia-caps/mig-minors");
  std::string name;
  for (unsigned number = 0; minors >> name >> number;) {
    if (number == minor) return name;
  }
  return "";
}

std::vector<std::string> ScanNvSwitches(const std::string& root) {
  std::vector<std::string> switches = Scan(root, "0x0680");
  for (std::string& entry : switches) entry = FunctionAt(root, entry);
  std::erase(switches, "");
  return switches;
}

}  // namespace rdmashim::host
