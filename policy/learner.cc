#include "policy/learner.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "policy/values.h"
#include "policy/wording.h"

namespace rdmashim::policy {
namespace {

enum class Form : uint8_t { kStrings, kNumbers, kSwitch };

struct Line {
  Rule rule;
  Form form;
  const char* comment;
};

constexpr auto kLines = std::to_array<Line>({
    {Rule::kDevices, Form::kStrings, "The devices that the run worked with. Others do not exist."},
    {Rule::kQpTypes, Form::kStrings,
     "With ud, driver or raw_packet, the path rules below can be got round."},
    {Rule::kRemoteAccess, Form::kStrings, "The rights that its regions and QPs gave to peers."},
    {Rule::kPeers, Form::kStrings,
     "Whom it talked to. Widen these to prefixes to run on other hosts."},
    {Rule::kSources, Form::kStrings,
     "The local addresses that it used. Remove this line to run on other hosts."},
    {Rule::kPkeys, Form::kNumbers, "Partitions, traffic classes and service levels of its paths."},
    {Rule::kTrafficClasses, Form::kNumbers, nullptr},
    {Rule::kServiceLevels, Form::kNumbers, nullptr},
    {Rule::kRdmaCm, Form::kSwitch, "Features, on only if it used them."},
    {Rule::kDevx, Form::kSwitch, nullptr},
    {Rule::kFlowSteering, Form::kSwitch, nullptr},
    {Rule::kGpuDevices, Form::kNumbers, "The GPUs that it opened. CUDA opens all that it can see."},
    {Rule::kGpuCapabilities, Form::kStrings, nullptr},
    {Rule::kImexChannels, Form::kNumbers, nullptr},
    {Rule::kDmabuf, Form::kSwitch,
     "The use of peermem, storage and gdrcopy is not seen, so they stay on."},
});

// A device's name may hold anything that TOML or a glob would read specially.
std::string Quote(const std::string& value) {
  return "\"" +
         absl::StrReplaceAll(value, {{"\\", R"(\\\\)"},
                                     {"\"", "\\\""},
                                     {"*", R"(\\*)"},
                                     {"?", R"(\\?)"},
                                     {"[", R"(\\[)"}}) +
         "\"";
}

}  // namespace

void Learner::Add(const Need& need) {
  if (need.rule == Rule::kLimits) {
    std::optional<uint64_t>& peak = peaks_[static_cast<size_t>(need.resource)];
    peak = std::max(peak.value_or(0), need.value);
  } else if (need.probe) {
    if (need.rule == Rule::kDevices) devices_opened_.insert(ValueOf(need));
  } else if (need.rule == Rule::kGpuCapabilities) {
    // Any one would do, and the first is the commonest.
    values_[need.rule].insert(ValueOf({.rule = need.rule, .value = need.value & -need.value}));
  } else if (!IsFixed(need.rule)) {
    values_[need.rule].insert(need.self ? "self" : ValueOf(need));
  }
}

std::string Learner::List(Rule rule) const {
  const auto found = values_.find(rule);
  std::set<std::string> values = found == values_.end() ? std::set<std::string>{} : found->second;
  // Libraries open every device to look at it. But a run that did nothing else wanted just that.
  if (rule == Rule::kDevices && values.empty()) values = devices_opened_;
  const bool quoted = std::ranges::find(kLines, rule, &Line::rule)->form == Form::kStrings;
  constexpr size_t kMostOnOneLine = 4;
  const bool tall = values.size() > kMostOnOneLine;
  const auto add = [&](std::string* out, const std::string& value) {
    *out += quoted ? Quote(value) : value;
  };
  return absl::StrCat(tall ? "[\n  " : "[", absl::StrJoin(values, tall ? ",\n  " : ", ", add),
                      tall ? ",\n]" : "]");
}

std::string Learner::Table(const std::string& name) const {
  std::string text = "[" + name + "]\n";
  for (const Line& line : kLines) {
    absl::string_view key = InfoOf(line.rule).key.c_str();
    if (!absl::ConsumePrefix(&key, name + ".")) continue;
    if (line.comment != nullptr) absl::StrAppend(&text, "# ", line.comment, "\n");
    const std::string used = values_.contains(line.rule) ? "true" : "false";
    absl::StrAppend(&text, key, " = ", line.form == Form::kSwitch ? used : List(line.rule), "\n");
  }
  return text;
}

std::string Learner::Write() const {
  std::string text = "version = 1\n\n" + Table("rdma");
  text +=
      "\n# The most that the run held at once. Leave room if its timing or its input varies.\n"
      "[rdma.limits]\n";
  for (const Word& limit : kLimits) {
    const uint64_t peak = peaks_[limit.value].value_or(0);
    const bool size = limit.value == static_cast<uint32_t>(verbs::Resource::kPinnedBytes);
    absl::StrAppend(&text, limit.name.c_str(), " = ",
                    size ? Quote(FormatSize(peak)) : absl::StrCat(peak), "\n");
  }
  return text + "\n" + Table("gpu");
}

}  // namespace rdmashim::policy
