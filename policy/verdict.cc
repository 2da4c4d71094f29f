#include "policy/verdict.h"

#include <cerrno>
#include <cinttypes>

#include "policy/names.h"
#include "verbs/describe.h"

namespace rdmashim::policy {
namespace {

using verbs::Feature;
using verbs::Request;
using verbs::Role;

// Indexed by Rule. A feature that is off answers as a device without it does.
constexpr std::array<int, static_cast<size_t>(Rule::kCount)> kErrors = {
    0, ENODEV, EACCES, EOPNOTSUPP, EOPNOTSUPP, EOPNOTSUPP, EOPNOTSUPP, EOPNOTSUPP, EACCES, ENOMEM,
};

bool IsHarmless(const Request& request) {
  const verbs::Param* param = request.FindParam(Role::kHarmless);
  return param != nullptr && request.Number(Role::kHarmless) == param->bits;
}

Verdict CheckFeature(const Rules& rules, const Request& request) {
  const Feature feature = IsHarmless(request) ? Feature::kNone : request.command->feature;
  const bool raw = feature == Feature::kRawPacket || request.Wants(Role::kWantsRaw) ||
                   request.Number(Role::kQpType) == IB_UVERBS_QPT_RAW_PACKET;
  if (raw && !rules.raw_packet) return {Rule::kRawPacket};
  if (feature == Feature::kFlowSteering && !rules.flow_steering) return {Rule::kFlowSteering};
  if (feature == Feature::kDevx && !rules.devx) return {Rule::kDevx};
  // libmlx5 asks for DEVX at every open, and does without when refused.
  if (request.Wants(Role::kWantsDevx) && !rules.devx) return {Rule::kDevxProbe};
  return {};
}

Verdict CheckAccess(const Rules& rules, const Request& request) {
  const uint64_t withheld = verbs::kAccessAllRemote & ~rules.remote_access;
  if (withheld != 0 && request.command->feature == Feature::kMemoryWindow) {
    return {Rule::kMemoryWindow, withheld};
  }
  uint64_t wanted = request.Number(Role::kAccess).value_or(0) & rules.ForbiddenAccess();
  if ((wanted & verbs::kAccessFlush) != 0) wanted |= verbs::kAccessRemoteWrite;
  if ((wanted & verbs::kAccessMwBind) != 0) wanted |= withheld;
  return wanted != 0 ? Verdict{Rule::kRemoteAccess, wanted & withheld} : Verdict{};
}

Verdict CheckReserved(const Rules& rules, const Request& request) {
  const std::optional<uint64_t> start = request.Number(Role::kStart);
  if (!start) return {};
  const uint64_t length = request.Number(Role::kLength).value_or(0);
  // An implicit on-demand region covers everything, but pins nothing and obeys page protections.
  if (*start == 0 && length == UINT64_MAX &&
      (request.Number(Role::kAccess).value_or(0) & verbs::kAccessOnDemand) != 0) {
    return {};
  }
  const bool overlaps = *start < rules.reserved_begin ? length > rules.reserved_begin - *start
                                                      : *start < rules.reserved_end;
  return overlaps ? Verdict{Rule::kReserved} : Verdict{};
}

void AddRights(verbs::Text& text, uint64_t rights) {
  const char* separator = "";
  for (const Word& word : kRemoteRights) {
    if ((rights & word.value) == 0) continue;
    text.Add("%s\"%s\"", separator, word.name.c_str());
    separator = ", ";
  }
}

}  // namespace

int Verdict::error() const { return kErrors[static_cast<size_t>(rule)]; }

Verdict Judge(const Rules& rules, const Request& request) {
  for (const auto check : {CheckFeature, CheckAccess, CheckReserved}) {
    if (const Verdict verdict = check(rules, request); verdict.refused()) return verdict;
  }
  return {};
}

void Explain(verbs::Text& text, const Verdict& verdict, const Request& request) {
  text.Add("refused ");
  verbs::Describe(text, request);
  text.Add(": ");
  switch (verdict.rule) {
    case Rule::kDevices:
      text.Add("that address is on a device that is not granted; add it to rdma.devices");
      break;
    case Rule::kMemoryWindow:
      text.Add("a memory window can carry every right, and ");
      [[fallthrough]];
    case Rule::kRemoteAccess:
      text.Add("rdma.remote_access withholds a right; to allow this, add ");
      AddRights(text, verdict.detail);
      break;
    case Rule::kRawPacket:
      text.Add("raw packets are off; use an RC, UC or UD queue pair");
      break;
    case Rule::kFlowSteering:
      text.Add("flow steering is off");
      break;
    case Rule::kDevx:
    case Rule::kDevxProbe:
      text.Add("DEVX is off; use the verbs interface");
      break;
    case Rule::kReserved:
      text.Add("the range overlaps rdmashim's sealed window; register only the program's memory");
      break;
    case Rule::kLimit:
      text.Add("the sandbox has all %" PRIu64 " that rdma.limits.%s allows; free some, or raise it",
               verdict.detail, LimitName(request.command->creates));
      break;
    case Rule::kNone:
    case Rule::kCount:
      break;
  }
}

}  // namespace rdmashim::policy
