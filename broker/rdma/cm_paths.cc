#include "broker/rdma/cm_paths.h"

#include <endian.h>

#include "absl/strings/str_cat.h"
#include "broker/rdma/shown_gids.h"
#include "host/route.h"
#include "policy/values.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using verbs::CmKey;
using verbs::Role;

std::vector<std::byte> SockaddrOf(const verbs::Gid& gid, uint16_t port) {
  sockaddr_in ipv4 = {AF_INET, htobe16(port), verbs::Load<in_addr>(verbs::BytesOf(gid), 12), {}};
  sockaddr_in6 ipv6 = {AF_INET6, htobe16(port), 0, verbs::Load<in6_addr>(verbs::BytesOf(gid)), 0};
  const verbs::Bytes bytes = verbs::IsIpv4(gid) ? verbs::BytesOf(ipv4) : verbs::BytesOf(ipv6);
  return {bytes.begin(), bytes.end()};
}

// Whether the id's source goes on the wire next, or into a QP's path.
bool UsesSource(const verbs::Request& request) {
  if (!request.Is(CmKey(RDMA_USER_CM_CMD_INIT_QP_ATTR))) {
    return request.Is(CmKey(RDMA_USER_CM_CMD_RESOLVE_ROUTE)) ||
           request.Is(CmKey(RDMA_USER_CM_CMD_JOIN_IP_MCAST)) ||
           request.Is(CmKey(RDMA_USER_CM_CMD_JOIN_MCAST));
  }
  return verbs::Load<rdma_ucm_init_qp_attr>(request.FindAttribute(UVERBS_ATTR_CORE_IN)->payload)
             .qp_state == static_cast<uint32_t>(verbs::QpState::kRtr);
}

}  // namespace

bool CmPaths::Concerns(const verbs::Request& request) {
  static constexpr auto kCommands = std::to_array<uint32_t>(
      {RDMA_USER_CM_CMD_RESOLVE_IP, RDMA_USER_CM_CMD_RESOLVE_ADDR, RDMA_USER_CM_CMD_RESOLVE_ROUTE,
       RDMA_USER_CM_CMD_LISTEN, RDMA_USER_CM_CMD_SET_OPTION, RDMA_USER_CM_CMD_INIT_QP_ATTR,
       RDMA_USER_CM_CMD_JOIN_IP_MCAST, RDMA_USER_CM_CMD_JOIN_MCAST});
  return std::ranges::any_of(kCommands, [&](uint32_t one) { return request.Is(CmKey(one)); });
}

std::vector<std::byte> CmPaths::SourceFor(const verbs::Request& request) const {
  if (!context_.layers.enforced().Restricts(Key::kSetGid)) return {};
  const std::optional<verbs::Bytes> source = request.Read(Role::kSource);
  const std::optional<verbs::Bytes> destination = request.Read(Role::kDestination);
  if (!source || !destination || verbs::Load<sa_family_t>(*destination) == AF_IB) return {};
  const verbs::Endpoint from = verbs::ParseSockaddr(*source).value_or(verbs::Endpoint());
  const std::optional<verbs::Endpoint> to = verbs::ParseSockaddr(*destination);
  if (!to || !from.IsAny() || verbs::IsLinkLocal(to->gid)) return {};
  const host::Route route = to->IsAny() ? host::Route() : context_.gid_tables->RouteTo(to->gid);
  const bool is_local = route.kind == host::Route::Kind::kLocal;
  if (!to->IsAny() && !is_local && route.netdev.empty()) return {};

  for (const grant::GrantedDevice& device : context_.grant.initial()) {
    for (unsigned number = 1; !device.hidden; ++number) {
      const auto leads_there = [&](const GidTable& table) {
        const absl::StatusOr<tenancy::ChosenGid>& chosen = table.chosen;
        return chosen.ok() && verbs::IsIpv4(chosen->gid) == verbs::IsIpv4(to->gid) &&
               !verbs::IsLinkLocal(chosen->gid) &&
               (to->IsAny() || chosen->gid == to->gid ||
                (is_local ? host::Port(device, number).HasGid(to->gid)
                          : chosen->netdev == route.netdev));
      };
      std::optional<GidTable> table = KnownGidTable(context_, device, number);
      if (!table) break;
      if (!leads_there(*table)) continue;
      // The address may have gone. Its index does not matter here, and is dearer to read.
      const verbs::Gid chosen = table->chosen->gid;
      if ((chosen == to->gid ? route : context_.gid_tables->RouteTo(chosen)).kind !=
          host::Route::Kind::kLocal)
        table = GidTableIn(context_, device, number, false);
      if (table && leads_there(*table)) return SockaddrOf(table->chosen->gid, from.port);
    }
  }
  return {};
}

uint8_t CmPaths::TypeOfService(uint8_t asked) {
  const uint8_t used = edits_.Map(Key::kSetTrafficClass, asked);
  session_.NoteProposedClass(used, asked);
  return used;
}

void CmPaths::EditOption(DecodedRequest& decoded) {
  const verbs::Request& request = decoded.request;
  const std::span<std::byte> value =
      decoded.Editable(request.FindAttribute(UVERBS_ATTR_UHW_IN)->payload);
  if (SetsTypeOfService(request) && !value.empty())
    verbs::Store(value, TypeOfService(verbs::Load<uint8_t>(value)));
  if (OptionOf(request).level != RDMA_OPTION_IB) return;
  for (size_t at = 0; at < value.size(); at += sizeof(verbs::PathRecord)) {
    auto record = verbs::Load<verbs::PathRecord>(value, at);
    record.traffic_class = TypeOfService(record.traffic_class);
    record.set_service_level(edits_.Map(Key::kSetServiceLevel, record.service_level()));
    verbs::Store(value.subspan(at), record);
  }
}

grant::GrantedDevice CmPaths::LastKnownDevice(const CmAddresses& id) const {
  std::optional<grant::GrantedDevice> known = context_.grant.LastKnown(id.ibdev_index);
  return known ? *std::move(known) : facts_.DeviceOf(context_, id);
}

// The QP would send from the chosen GID, and its peer expect the id's.
void CmPaths::CheckSource(const CmAddresses& id, const host::RdmaDevice& device) {
  const std::optional<verbs::Endpoint> source = verbs::ParseSockaddr(verbs::BytesOf(id.src_addr));
  if (!source) return;
  const auto has_source = [&] { return table_->chosen.ok() && table_->chosen->gid == source->gid; };
  table_ = KnownGidTable(context_, device, id.port_num);
  // Where the host's index is shown, that must be right too.
  if (table_ && (!has_source() || table_->keeps_host_indexes))
    table_ = GidTableIn(context_, facts_.DeviceOf(context_, id), id.port_num, false);
  if (!table_ || has_source()) return;
  control::Fault fault = FaultOfIndex(*table_, device, id.port_num, 0);
  if (table_->chosen.ok()) {
    const std::string chosen = policy::FormatAddress(table_->chosen->gid);
    fault.evidence = absl::StrCat("its address is ", policy::FormatAddress(source->gid),
                                  ", and rdma.set.gid gives the job ", chosen, " on ", device.name);
    fault.remedy = absl::StrCat("bind to ", chosen, ", and give that address to its peers");
  }
  edits_.Fail(EADDRNOTAVAIL, std::move(fault));
}

std::optional<uint8_t> CmPaths::EditRequest(DecodedRequest& decoded) {
  const verbs::Request& request = decoded.request;
  if (request.Is(CmKey(RDMA_USER_CM_CMD_SET_OPTION))) EditOption(decoded);
  const auto number = static_cast<uint32_t>(request.Number(Role::kHandle).value_or(0));
  // A route takes its class from the id, and so does a connection that iWARP accepts.
  const bool listens = request.Is(CmKey(RDMA_USER_CM_CMD_LISTEN));
  bool needs_class = (listens || request.Is(CmKey(RDMA_USER_CM_CMD_RESOLVE_ROUTE))) &&
                     context_.layers.enforced().Restricts(Key::kSetTrafficClass) &&
                     !facts_.HasTypeOfService(number);
  const bool needs_source =
      context_.layers.enforced().Restricts(Key::kSetGid) && UsesSource(request);
  CmAddresses id{};
  if ((needs_source || (needs_class && !listens)) && facts_.Query(number, id) == 0 &&
      id.port_num != 0) {
    const grant::GrantedDevice device = LastKnownDevice(id);
    if (needs_source && !device.hidden) CheckSource(id, device);
    // There the option is a class of service that the subnet manager defines.
    needs_class &= !host::Port(device, id.port_num).IsInfiniBand();
  }
  if (!needs_class) return std::nullopt;
  const policy::Need need = {.key = Key::kTrafficClasses, .value = TypeOfService(0)};
  edits_.needs.Add(need);
  return context_.layers.Refuses(need) ? std::nullopt
                                       : std::optional(static_cast<uint8_t>(need.value));
}

void CmPaths::EditProposal(std::span<std::byte> response) {
  auto attributes = verbs::Load<ib_uverbs_qp_attr>(response);
  if (!context_.sets_paths || (attributes.qp_attr_mask & verbs::kQpAv) == 0 ||
      attributes.ah_attr.is_global == 0)
    return;
  ib_uverbs_global_route& route = attributes.ah_attr.grh;
  const uint8_t proposed = route.traffic_class;
  route.traffic_class = edits_.MapProposedClass(proposed);
  if (route.traffic_class != proposed || !session_.AskedBehind(proposed))
    session_.NoteProposedClass(route.traffic_class, proposed);
  if (table_) route.sgid_index = table_->ShownIndex();
  verbs::Store(response, attributes);
}

bool CmPaths::EditProposalAhead(uint32_t id, std::span<std::byte> response) {
  if (context_.layers.enforced().Restricts(Key::kSetGid)) {
    CmAddresses addresses{};
    if (facts_.Query(id, addresses) != 0 || addresses.port_num == 0) return false;
    if (const grant::GrantedDevice device = LastKnownDevice(addresses); !device.hidden)
      CheckSource(addresses, device);
    if (edits_.needs.failure() != 0 || (table_ && table_->keeps_host_indexes)) return false;
  }
  EditProposal(response);
  return edits_.list().empty();
}

void CmPaths::EditEvent(std::span<std::byte> response, bool is_of_datagram_id) const {
  auto event = verbs::Load<rdma_ucm_event_resp>(response);
  if (event.event != cm_event::kMulticastJoin &&
      (event.event != cm_event::kEstablished || !is_of_datagram_id))
    return;
  ib_uverbs_ah_attr& path = event.param.ud.ah_attr;
  if (path.is_global == 0) return;
  if (!session_.AskedBehind(path.grh.traffic_class))
    session_.NoteProposedClass(path.grh.traffic_class, path.grh.traffic_class);
  if (context_.gid_tables->HasMoved(context_.layers, path.port_num, path.grh.sgid_index))
    path.grh.sgid_index = 0;
  verbs::Store(response, event);
}

}  // namespace rdmashim::broker
