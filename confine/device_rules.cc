#include "confine/device_rules.h"

#include <set>

#include "confine/guarded_nodes.h"
#include "nvidia/nodes.h"

namespace rdmashim::confine {
namespace {

using DriverPatterns = std::vector<std::pair<protocol::NodePattern, DirectDrivers>>;

DriverPatterns PatternsOfDrivers(const host::DeviceNumbers& numbers) {
  DriverPatterns all;
  for (const protocol::NodePattern& pattern : NodePatterns(numbers.devices, numbers.cm_node))
    all.emplace_back(pattern, NumberSpan::kShut);
  const std::vector<nvidia::Major> majors = nvidia::NvidiaMajors(numbers.devices);
  for (const nvidia::Major& one : majors) {
    const std::optional<nvidia::Node> node = nvidia::FindNode(majors, makedev(one.number, 0));
    const nvidia::NodeKind kind = node ? node->kind : nvidia::NodeKind::kShared;
    all.emplace_back(AllOfMajor(one.number), kind == nvidia::NodeKind::kStorage ? kStorageDriver
                                             : kind == nvidia::NodeKind::kGdrcopy
                                                 ? kGdrcopyDriver
                                                 : NumberSpan::kShut);
  }
  for (size_t i = 0; i < host::kOtherDrivers.size(); ++i) {
    for (const auto& pattern : NodePatterns(numbers.devices, host::kOtherDrivers[i]))
      all.emplace_back(pattern, 1U << i);
  }
  return all;
}

}  // namespace

std::vector<NumberSpan> ClassifyNumbers(const host::DeviceNumbers& numbers) {
  const DriverPatterns patterns = PatternsOfDrivers(numbers);
  // The last key of every run of numbers that could differ from its neighbours.
  std::set<uint32_t> ends = {UINT32_MAX};
  const auto add_run = [&](dev_t first, dev_t last) {
    ends.insert({NumberSpan::KeyOf(first) - 1, NumberSpan::KeyOf(last)});
  };
  for (const auto& [first, last] : host::kDynamicMajors) {
    for (unsigned one = first; one <= last; ++one)
      add_run(makedev(one, 0), makedev(one, host::kLastMinor));
  }
  for (const auto& [first, last] : host::kDynamicMiscMinors)
    add_run(makedev(host::kMiscMajor, first), makedev(host::kMiscMajor, last));
  for (const unsigned one : numbers.misc_minors)
    add_run(makedev(host::kMiscMajor, one), makedev(host::kMiscMajor, one));
  for (const auto& [pattern, driver] : patterns)
    add_run(pattern.value, pattern.value | (~pattern.mask & makedev(0, host::kLastMinor)));

  std::vector<NumberSpan> spans;
  for (const uint32_t last : ends) {
    const dev_t number = makedev(last >> NumberSpan::kMinorBits, last & host::kLastMinor);
    const auto found =
        std::ranges::find_if(patterns, [&](const auto& row) { return row.first.Matches(number); });
    const DirectDrivers driver = found != patterns.end()    ? found->second
                                 : numbers.IsVacant(number) ? NumberSpan::kShut
                                                            : NumberSpan::kUnrelated;
    if (!spans.empty() && spans.back().driver == driver) spans.pop_back();
    spans.push_back({last, driver});
  }
  return spans;
}

}  // namespace rdmashim::confine
