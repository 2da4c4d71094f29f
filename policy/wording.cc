#include "policy/wording.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "policy/ceiling.h"
#include "policy/values.h"

namespace rdmashim::policy {
namespace {

using verbs::Resource;

std::string Quoted(uint32_t qp_types) {
  return "\"" + absl::StrJoin(WordsIn(qp_types, kQpTypeWords), "\", \"") + "\"";
}

std::string Amount(Resource resource, uint64_t amount) {
  return resource == Resource::kPinnedBytes ? FormatSize(amount) : absl::StrCat(amount);
}

// Fills in what `value` says.
bool ParseValue(const std::string& value, Need& need) {
  const auto take = [&](const auto& parsed) {
    need.value = parsed.value_or(0);
    return parsed.ok();
  };
  switch (need.rule) {
    case Rule::kDevices:
      need.device = value;
      return true;
    case Rule::kQpTypes:
      return take(ParseWord(value, kQpTypeWords));
    case Rule::kRemoteAccess:
      return take(ParseWord(value, kRemoteRights));
    case Rule::kPeers:
    case Rule::kSources: {
      if (value.starts_with("lid:")) return take(ParseNumber(value.substr(4), UINT16_MAX));
      const auto range = ParsePrefix(value);
      if (range.ok()) need.address = range->first;
      return range.ok();
    }
    case Rule::kPkeys:
    case Rule::kTrafficClasses:
    case Rule::kServiceLevels:
    case Rule::kGpuDevices:
    case Rule::kImexChannels:
      return take(ParseNumber(value, UINT16_MAX));
    case Rule::kGpuCapabilities:
      for (const absl::string_view word : absl::StrSplit(value, '|')) {
        need.value |= ParseWord(std::string(word), kCapabilityWords).value_or(0);
      }
      return need.value != 0;
    case Rule::kLimits:
      return take(ParseSize(value));
    default:
      return true;
  }
}

}  // namespace

std::string KeyOf(const Need& need) {
  std::string key = InfoOf(need.rule).key.c_str();
  for (const Word& limit : kLimits) {
    if (need.rule == Rule::kLimits && limit.value == static_cast<uint32_t>(need.resource)) {
      absl::StrAppend(&key, ".", limit.name.c_str());
    }
  }
  return key;
}

std::string ValueOf(const Need& need) {
  if (need.address) return FormatAddress(*need.address);
  switch (need.rule) {
    case Rule::kDevices:
      return std::string(need.device);
    case Rule::kQpTypes:
      return absl::StrJoin(WordsIn(static_cast<uint32_t>(need.value), kQpTypeWords), "");
    case Rule::kRemoteAccess:
      return absl::StrJoin(WordsIn(static_cast<uint32_t>(need.value), kRemoteRights), "");
    case Rule::kPeers:
      return absl::StrCat("lid:", need.value);
    case Rule::kPkeys:
      return absl::StrFormat("0x%04x", need.value);
    case Rule::kRdmaCm:
    case Rule::kDevx:
    case Rule::kFlowSteering:
    case Rule::kDmabuf:
    case Rule::kPeermem:
    case Rule::kStorage:
    case Rule::kGdrcopy:
      return "true";
    case Rule::kGpuCapabilities:
      return absl::StrJoin(WordsIn(static_cast<uint32_t>(need.value), kCapabilityWords), "|");
    default:
      return Amount(need.resource, need.value);
  }
}

std::optional<Need> ParseNeed(const std::string& key, const std::string& value) {
  std::vector<Need> candidates;
  candidates.reserve(kRuleInfo.size());
  for (size_t rule = 0; rule < kRuleInfo.size(); ++rule) {
    candidates.push_back({.rule = static_cast<Rule>(rule)});
  }
  for (const Word& limit : kLimits) {
    candidates.push_back({.rule = Rule::kLimits, .resource = static_cast<Resource>(limit.value)});
  }
  for (Need& need : candidates) {
    if (KeyOf(need) == key && ParseValue(value, need)) return need;
  }
  return std::nullopt;
}

std::string Explain(const Policy& policy, const Need& need) {
  const std::string key = KeyOf(need);
  const std::string value = ValueOf(need);
  if (policy.ceiling && !IsFixed(need.rule) && !policy.ceiling->Allows(need)) {
    return absl::StrCat(key, " of the site's ceiling ", kCeilingPath, " does not allow ", value,
                        "; ask its administrator");
  }
  switch (need.rule) {
    case Rule::kRdmaCm:
    case Rule::kDevx:
    case Rule::kFlowSteering:
    case Rule::kPeermem:
    case Rule::kStorage:
    case Rule::kGdrcopy:
      return key + " is off; to allow this, set it to true";
    case Rule::kDmabuf:
      return absl::StrCat(key, " is off", policy.gpu.names_dmabuf ? "" : ", as no NIC is granted",
                          "; to allow this, set it to true");
    case Rule::kGpuCapabilities:
      return absl::StrCat(key, " does not have \"", absl::StrReplaceAll(value, {{"|", "\" or \""}}),
                          "\"; to allow this, add it");
    case Rule::kLimits:
      return absl::StrCat(
          "the sandbox's quota ", key, " is ",
          Amount(need.resource, policy.limits[static_cast<size_t>(need.resource)].value_or(0)),
          ", and this would make ", value, "; free some, or raise it");
    case Rule::kWindow:
      return "the range overlaps rdmashim's sealed window; register only the program's memory";
    case Rule::kForeignQp:
      return "no live thread of this sandbox made QP " + value +
             "; connect one of the program's own";
    case Rule::kPkeys:
    case Rule::kTrafficClasses:
    case Rule::kServiceLevels:
    case Rule::kGpuDevices:
    case Rule::kImexChannels:
      return absl::StrCat(key, " does not have ", value, "; to allow this, add it");
    default:
      break;
  }
  if (need.rule == Rule::kQpTypes && !policy.names_qp_types && need.value != kRawPacket) {
    return absl::StrCat("\"", value, "\" QPs would get round the policy's path rules; to allow ",
                        "them all the same, name them in ", key);
  }
  return absl::StrCat(key, " does not have \"", value, "\"; to allow this, add it",
                      need.self ? ", or \"self\"" : "");
}

std::vector<std::string> Notes(const Policy& policy) {
  std::vector<std::string> notes;
  if (policy.ceiling) {
    notes.push_back(absl::StrCat("the ceiling ", kCeilingPath, " bounds each list as well"));
  }
  if (!policy.enforce) {
    notes.emplace_back("mode is \"audit\": what the rules forbid is logged and allowed");
  }
  const uint32_t unconnected = policy.rules.qp_types & kUnconnectedTypes;
  if (policy.RestrictsPaths() && !policy.names_qp_types) {
    notes.push_back(Quoted(kUd | kDriverType) +
                    " QPs are off, as they would get round the path rules; name them in "
                    "rdma.qp_types to have them all the same");
  } else if (policy.RestrictsPaths() && unconnected != 0) {
    notes.push_back("rdma.qp_types names " + Quoted(unconnected) +
                    ", with which a program can address the NIC itself; the path rules hold for "
                    "connected QPs only");
  }
  if (policy.rules.devx) {
    notes.emplace_back(
        "rdma.devx lets a program command mlx5 firmware itself; only rdma.devices holds against "
        "that");
  }
  if ((policy.accepted & kHiddenNodes) != 0) {
    notes.emplace_back(
        "accept has \"hidden_nodes\": without Landlock, a program can open the nodes itself");
  }
  if ((policy.accepted & kNetlinkView) != 0) {
    notes.emplace_back(
        "accept has \"netlink_view\": io_uring is allowed, and can make a real RDMA netlink "
        "socket");
  }
  return notes;
}

}  // namespace rdmashim::policy
