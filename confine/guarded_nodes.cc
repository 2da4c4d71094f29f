#include "confine/guarded_nodes.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace rdmashim::confine {
namespace {

std::vector<protocol::NodePattern> WithMajorsNamed(std::set<unsigned> majors,
                                                   const std::string& devices, const char* name) {
  const absl::string_view characters = *absl::StrSplit(devices, "Block devices:").begin();
  for (const absl::string_view line : absl::StrSplit(characters, '\n')) {
    const std::pair<std::string, std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    unsigned number = 0;
    if (absl::StartsWith(fields.second, name) && absl::SimpleAtoi(fields.first, &number))
      majors.insert(number);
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
  constexpr unsigned kDrmMajor = 226;  // the only one of them that is fixed
  std::set<unsigned> fixed;
  if (std::string_view(driver.name) == "drm") fixed.insert(kDrmMajor);
  std::vector<protocol::NodePattern> patterns = WithMajorsNamed(fixed, devices, driver.name);
  // Its major may have another name, or be one that many drivers share.
  for (const host::HostNode& node : host::NodesOf(driver)) {
    if (!IsAmong(patterns, node.number)) patterns.push_back({node.number, UINT64_MAX});
  }
  return patterns;
}

}  // namespace rdmashim::confine
