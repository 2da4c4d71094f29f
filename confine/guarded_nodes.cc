#include "confine/guarded_nodes.h"

#include <set>

#include "base/files.h"

namespace rdmashim::confine {
namespace {

std::vector<protocol::NodePattern> WithMajorsNamed(std::set<unsigned> majors,
                                                   const std::string& devices, const char* prefix) {
  for (const auto& [number, name] : ParseDeviceList(devices)) {
    if (name.starts_with(prefix)) majors.insert(number);
  }
  std::vector<protocol::NodePattern> patterns;
  std::ranges::transform(majors, std::back_inserter(patterns), AllOfMajor);
  return patterns;
}

}  // namespace

std::vector<protocol::NodePattern> NodePatterns(const std::string& devices,
                                                std::optional<dev_t> cm_node) {
  // The first few dozen nodes have this major; the modules allocate others for the rest.
  constexpr unsigned kInfinibandMajor = 231;
  std::vector<protocol::NodePattern> patterns =
      WithMajorsNamed({kInfinibandMajor}, devices, "infiniband");
  if (cm_node) patterns.push_back({*cm_node, UINT64_MAX});
  return patterns;
}

std::vector<protocol::NodePattern> NodePatterns(const std::string& devices,
                                                const host::OtherDriver& driver) {
  constexpr unsigned kDrmMajor = 226;  // the other drivers' majors are dynamic
  std::set<unsigned> fixed;
  if (std::string_view(driver.name) == "drm") fixed.insert(kDrmMajor);
  std::vector<protocol::NodePattern> patterns = WithMajorsNamed(fixed, devices, driver.name);
  // The driver's major may be registered under another name, or shared with other drivers.
  for (const host::HostNode& node : host::NodesOf(driver)) {
    if (!IsAmong(patterns, node.number)) patterns.push_back({node.number, UINT64_MAX});
  }
  return patterns;
}

}  // namespace rdmashim::confine
