#include "policy/rules.h"

namespace rdmashim::policy {
namespace {

using verbs::Feature;
using verbs::Request;
using verbs::Role;

constexpr auto kTypeOfQp = std::to_array<std::pair<uint64_t, uint32_t>>({
    {IB_UVERBS_QPT_RC, kRc},
    {IB_UVERBS_QPT_UC, kUc},
    {IB_UVERBS_QPT_UD, kUd},
    {IB_UVERBS_QPT_XRC_INI, kXrc},
    {IB_UVERBS_QPT_XRC_TGT, kXrc},
    {IB_UVERBS_QPT_DRIVER, kDriverType},
});

uint32_t QpTypes(const Request& request) {
  const Feature feature = request.command->feature;
  uint32_t types = 0;
  if (feature == Feature::kXrc || request.Number(Role::kSrqType) == IB_UVERBS_SRQT_XRC) {
    types |= kXrc;
  }
  if (feature == Feature::kRawPacket || request.HasBitsOf(Role::kUsesRaw)) types |= kRawPacket;
  const std::optional<uint64_t> type = request.Number(Role::kQpType);
  if (!type) return types;
  for (const auto& [number, bit] : kTypeOfQp) {
    if (*type == number)
      return types | bit | (request.HasBitsOf(Role::kDriverQp) ? kDriverType : 0);
  }
  // Raw packets, whose payload may have another layout; or a type that is not known to be tamer.
  return types | kRawPacket;
}

bool OverlapsReserved(const RequestRules& rules, const Request& request) {
  const std::optional<uint64_t> start = request.Number(Role::kStart);
  if (!start) return false;
  const uint64_t length = request.Number(Role::kLength).value_or(0);
  // An implicit on-demand region covers everything, but pins nothing and obeys page protections.
  if (*start == 0 && length == UINT64_MAX &&
      (request.Number(Role::kAccess).value_or(0) & verbs::kAccessOnDemand) != 0) {
    return false;
  }
  return *start < rules.reserved_begin ? length > rules.reserved_begin - *start
                                       : *start < rules.reserved_end;
}

}  // namespace

// A flush counts as a write. A memory window is bound on the data path, with any rights at all.
uint32_t RightsOf(uint64_t access) {
  if ((access & verbs::kAccessMwBind) != 0) return verbs::kAccessAllRemote;
  return (access & verbs::kAccessAllRemote) |
         ((access & verbs::kAccessFlush) != 0 ? verbs::kAccessRemoteWrite : 0);
}

RequestedFeatures::RequestedFeatures(const RequestRules& rules, const Request& request)
    : qp_types(QpTypes(request)),
      rights(RightsOf(request.Number(Role::kAccess).value_or(0))),
      reserved(OverlapsReserved(rules, request)) {
  const verbs::Param* harmless = request.FindParam(Role::kHarmless);
  if (harmless != nullptr && request.Number(Role::kHarmless) == harmless->bits) return;
  const Feature feature = request.command->feature;
  flow_steering = feature == Feature::kFlowSteering;
  // libmlx5 asks for a DEVX context at every open, and does without when refused.
  probe = request.HasBitsOf(Role::kUsesDevx);
  devx = probe || feature == Feature::kDevx;
  dmabuf = request.Read(Role::kDmabufFd).has_value();
  if (verbs::IsDmabufProbe(request)) {
    probe = true;
    rights = 0;
  }
  if (feature == Feature::kMemoryWindow) {
    rights = verbs::kAccessAllRemote;
    error = EOPNOTSUPP;
  }
}

bool RequestRules::Allows(const Need& need) const {
  switch (need.key) {
    case Key::kQpTypes:
      return (qp_types & need.value) != 0;
    case Key::kRemoteAccess:
      return (remote_access & need.value) != 0;
    case Key::kRdmaCm:
      return rdma_cm;
    case Key::kDevx:
      return devx;
    case Key::kDmabuf:
      return dmabuf;
    case Key::kFlowSteering:
      return flow_steering;
    default:
      return false;
  }
}

uint32_t RequestRules::ForbiddenAccess() const {
  uint32_t forbidden = 0;
  for (uint32_t flag = 1; flag != 0; flag <<= 1) {
    if ((RightsOf(flag) & ~remote_access) != 0) forbidden |= flag;
  }
  return forbidden;
}

std::optional<Need> FirstRefused(const RequestRules& rules, const Request& request) {
  std::optional<Need> refused;
  RequestedFeatures(rules, request).ForEachNeed([&](const Need& need) {
    if (!refused && !rules.Allows(need)) refused = need;
  });
  return refused;
}

}  // namespace rdmashim::policy
