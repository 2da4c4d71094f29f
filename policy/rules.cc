#include "policy/rules.h"

#include "verbs/firmware.h"
#include "verbs/table.h"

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
  const uint32_t bit = TypeOfQp(*type);
  // The payload of a raw packet QP may have another layout.
  return types | bit | (bit != kRawPacket && request.HasBitsOf(Role::kDriverQp) ? kDriverType : 0);
}

bool Overlaps(const RequestRules& rules, uint64_t start, uint64_t length) {
  return start < rules.reserved_begin ? length > rules.reserved_begin - start
                                      : start < rules.reserved_end;
}

bool RegionOverlaps(const RequestRules& rules, const Request& request) {
  const std::optional<uint64_t> start = request.Number(Role::kStart);
  if (!start) return false;
  // A UMEM's start is then an offset.
  if (request.command->creates == verbs::Resource::kPinnedBytes && request.Read(Role::kDmabufFd))
    return false;
  const uint64_t length = request.Number(Role::kLength).value_or(0);
  // An implicit on-demand region covers everything, but pins nothing and obeys page protections.
  if (*start == 0 && length == UINT64_MAX &&
      (request.Number(Role::kAccess).value_or(0) & verbs::kAccessOnDemand) != 0) {
    return false;
  }
  return Overlaps(rules, *start, length);
}

// The driver may work a queue's length out itself, so any start below the window counts.
bool QueueOverlaps(const RequestRules& rules, uint64_t start) {
  return start != 0 && start < rules.reserved_end;
}

// The kind of queue whose memory the request's payload names, if any.
verbs::Resource QueueMadeBy(const Request& request) {
  if (request.Is(verbs::MethodKey(UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE)) ||
      request.Is(verbs::ExtendedKey(IB_USER_VERBS_EX_CMD_CREATE_WQ)))
    return verbs::Resource::kQp;
  bool has_none = request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_OPEN_QP));
  request.ForEach(Role::kRss, [&](const verbs::Param& param, verbs::Bytes value) {
    has_none |= param.bits == 0 || (verbs::Load<uint32_t>(value) & param.bits) != 0;
  });
  return has_none ? verbs::Resource::kNone : request.command->creates;
}

bool PayloadOverlaps(const RequestRules& rules, const Request& request) {
  using enum verbs::Resource;
  const verbs::Resource made = QueueMadeBy(request);
  if (made != kCq && made != kQp && made != kSrq) return false;
  const verbs::Bytes payload = request.FindAttribute(UVERBS_ATTR_UHW_IN)->bytes();
  const verbs::QueueOffsets& queues = verbs::FindVendor(request.header.driver_id)->queues;
  const auto overlaps = [&](size_t at) {
    return QueueOverlaps(rules, verbs::Load<uint64_t>(payload, at)) ||
           (queues.ignores_length && payload.size() < at + sizeof(uint64_t));
  };
  return std::ranges::any_of(made == kCq   ? queues.cq
                             : made == kQp ? queues.qp
                                           : queues.srq,
                             overlaps) ||
         (request.Number(Role::kQpType) == IB_UVERBS_QPT_RAW_PACKET &&
          std::ranges::any_of(queues.raw_packet_qp, overlaps));
}

uint32_t DevxLevel(const Request& request, const std::optional<verbs::Inbox>& inbox) {
  const Feature feature = request.command->feature;
  if (feature != Feature::kDevx) return feature == Feature::kUnvettedDevx ? kDevxUnvetted : 0;
  if (inbox && inbox->fault != nullptr) return kDevxUnvetted;
  // The kernel answers this without a DEVX context too, and libmlx5 sends it at every open.
  return inbox && inbox->opcode == verbs::kQueryHcaCap ? 0 : kDevxVetted;
}

}  // namespace

uint32_t TypeOfQp(uint64_t type) {
  for (const auto& [number, bit] : kTypeOfQp) {
    if (type == number) return bit;
  }
  return kRawPacket;  // or a type that is not known to be tamer
}

// A flush counts as a write. A memory window is bound on the data path, with any rights at all.
uint32_t RightsOf(uint64_t access) {
  if ((access & verbs::kAccessMwBind) != 0) return verbs::kAccessAllRemote;
  return (access & verbs::kAccessAllRemote) |
         ((access & verbs::kAccessFlush) != 0 ? verbs::kAccessRemoteWrite : 0);
}

RequestedFeatures::RequestedFeatures(const RequestRules& rules, const Request& request)
    : qp_types(QpTypes(request)),
      rights(RightsOf(request.Number(Role::kAccess).value_or(0))),
      reserved(RegionOverlaps(rules, request) || PayloadOverlaps(rules, request)) {
  const Feature feature = request.command->feature;
  flow_steering = feature == Feature::kFlowSteering;
  // libmlx5 asks for a DEVX context at every open, and does without when refused.
  const bool asks_for_devx = request.HasBitsOf(Role::kUsesDevx);
  const std::optional<verbs::Inbox> inbox = verbs::Inbox::Of(request);
  devx = asks_for_devx ? kDevxVetted : DevxLevel(request, inbox);
  probe = asks_for_devx || (inbox && inbox->probe);
  dmabuf = request.Read(Role::kDmabufFd).has_value();
  reserved |= QueueOverlaps(rules, request.Number(Role::kQueue).value_or(0));
  request.ForEach(Role::kBuffer, [&](const verbs::Param& /*param*/, verbs::Bytes value) {
    const auto buffer = verbs::Load<verbs::BufferDescriptor>(value);
    const bool of_address = buffer.type == verbs::BufferDescriptor::kOfAddress;
    dmabuf |= !of_address;
    reserved |= of_address && Overlaps(rules, buffer.address, buffer.length);
  });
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
      return need.value <= devx;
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
