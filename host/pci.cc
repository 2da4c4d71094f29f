#include "host/pci.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/files.h"

namespace rdmashim::host {

bool IsPciAddress(std::string_view name) {
  const size_t size = name.size();
  return size >= 12 && name.find_first_not_of("0123456789abcdef:.") == std::string_view::npos &&
         name[size - 2] == '.' && name[size - 5] == ':' && name[size - 8] == ':';
}

std::vector<std::string> PciChain(const std::string& path) {
  std::vector<std::string> chain;
  for (std::string at = path; !at.empty(); at = ParentOf(at)) {
    if (IsPciAddress(BaseName(at))) chain.insert(chain.begin(), at);
  }
  return chain;
}

std::string PciFunctionOf(const std::string& path) {
  const std::vector<std::string> chain = PciChain(path);
  return chain.empty() ? "" : chain.back();
}

std::string HostBridgeOf(const std::string& path) {
  const std::vector<std::string> chain = PciChain(path);
  return chain.empty() ? "" : ParentOf(chain.front());
}

int NumaNodeOf(const std::string& function) {
  int node = -1;
  return absl::SimpleAtoi(ReadAttribute(function + "/numa_node"), &node) ? node : -1;
}

Distance DistanceBetween(const std::string& function, const std::string& other) {
  if (HostBridgeOf(function) != HostBridgeOf(other)) {
    return NumaNodeOf(function) == NumaNodeOf(other) ? Distance::kNode : Distance::kSys;
  }
  const std::vector<std::string> ours = PciChain(function);
  const std::vector<std::string> theirs = PciChain(other);
  const auto [our_fork, their_fork] = std::ranges::mismatch(ours, theirs);
  if (our_fork == ours.begin()) return Distance::kPhb;
  // Below a switch's upstream port come one downstream port and the function itself.
  const bool one_switch = ours.end() - our_fork <= 2 && theirs.end() - their_fork <= 2;
  return one_switch ? Distance::kPix : Distance::kPxb;
}

}  // namespace rdmashim::host
