#include "sandbox/guarded_nodes.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace rdmashim::sandbox {

std::vector<protocol::NodePattern> NodePatterns(const std::string& devices,
                                                std::optional<dev_t> cm_node) {
  // The first few dozen nodes have this major; the modules allocate others for the rest.
  constexpr unsigned kInfinibandMajor = 231;
  std::set<unsigned> majors = {kInfinibandMajor};
  for (const absl::string_view line : absl::StrSplit(devices, '\n')) {
    const std::pair<std::string, std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    unsigned number = 0;
    if (absl::StartsWith(fields.second, "infiniband") && absl::SimpleAtoi(fields.first, &number)) {
      majors.insert(number);
    }
  }
  std::vector<protocol::NodePattern> patterns;
  patterns.reserve(majors.size() + 1);
  for (const unsigned number : majors) patterns.push_back(AllOfMajor(number));
  if (cm_node) patterns.push_back({*cm_node, UINT64_MAX});
  return patterns;
}

}  // namespace rdmashim::sandbox
