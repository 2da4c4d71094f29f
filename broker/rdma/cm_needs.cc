#include "broker/rdma/cm_needs.h"

#include <endian.h>
#include <netinet/in.h>

#include <algorithm>

#include "broker/rdma/path_needs.h"
#include "broker/session/caller_namespaces.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using policy::Needs;
using verbs::CmKey;
using verbs::Endpoint;
using verbs::Request;
using verbs::Role;

constexpr uint16_t kFirstUnprivilegedPort = 1024;

enum class IdUse : uint8_t {
  kSends,  // through the id's device, which it must have
  kListens,
  kQueries,  // refused in silence, as the event that led to it has been recorded already
  kSetsOption,
};

// An id that the policy refuses can still be rejected, moved and destroyed.
constexpr auto kIdUses = std::to_array<std::pair<uint32_t, IdUse>>({
    {RDMA_USER_CM_CMD_RESOLVE_ROUTE, IdUse::kSends},
    {RDMA_USER_CM_CMD_CONNECT, IdUse::kSends},
    {RDMA_USER_CM_CMD_ACCEPT, IdUse::kSends},
    {RDMA_USER_CM_CMD_JOIN_IP_MCAST, IdUse::kSends},
    {RDMA_USER_CM_CMD_JOIN_MCAST, IdUse::kSends},
    {verbs::kCmResolveIbService, IdUse::kSends},
    {RDMA_USER_CM_CMD_LISTEN, IdUse::kListens},
    {RDMA_USER_CM_CMD_QUERY, IdUse::kQueries},
    {RDMA_USER_CM_CMD_QUERY_ROUTE, IdUse::kQueries},
    {RDMA_USER_CM_CMD_SET_OPTION, IdUse::kSetsOption},
});

static_assert(sizeof(verbs::PathRecord) == sizeof(ib_path_rec_data));

// Libraries open the node and make an id whether or not they will use it, so rdma.rdma_cm applies
// to what gives an id an address. librdmacm also binds one to nothing in particular, to see if
// AF_IB works.
Needs FeatureNeeds(const CmFacts& facts, const Request& request) {
  Needs needs;
  // An id belongs to the network namespace of the thread that makes it.
  if (request.Is(CmKey(RDMA_USER_CM_CMD_CREATE_ID)) && !facts.CallerSharesNetwork()) {
    needs.Add(policy::Violation{ENODEV, kOtherNetwork});
  }
  const std::optional<verbs::Bytes> source = request.Read(Role::kSource);
  const bool reaches_out = request.Read(Role::kDestination) ||
                           request.Is(CmKey(RDMA_USER_CM_CMD_LISTEN)) ||
                           request.Is(CmKey(verbs::kCmResolveIbService));
  if (!reaches_out && !source) return needs;
  const Endpoint bound = verbs::ParseSockaddr(source.value_or(verbs::Bytes{})).value_or(Endpoint{});
  needs.Add({.key = Key::kRdmaCm,
             .probe = !reaches_out && verbs::Load<sa_family_t>(*source) == AF_IB && bound.IsAny()});
  if (bound.port != 0 && bound.port < kFirstUnprivilegedPort && facts.OnlyBrokerMayBindLowPorts()) {
    needs.Fail(-EACCES);
  }
  return needs;
}

Needs DestinationNeeds(const NeedsContext& context, const CmFacts& facts, verbs::Bytes sockaddr) {
  const std::optional<Endpoint> peer = verbs::ParseSockaddr(sockaddr);
  if (!peer) return {};
  // An address is a port's own if it can be bound there. On InfiniBand and iWARP no GID says so.
  std::optional<grant::GrantedDevice> owner;
  const policy::Need need = {.key = Key::kPeers, .address = peer->gid};
  Needs needs = PeerNeeds(context, need, [&] {
    if (peer->IsAny()) return true;
    CmAddresses bound{};
    if (facts.TryBind(sockaddr, bound) == 0 && bound.port_num != 0)
      owner = facts.DeviceOf(context, bound);
    // The kernel reports a link-local peer without its scope, and that cannot be bound.
    return owner ? !owner->hidden : IsOfGrantedPort(context, need);
  });
  if (owner && owner->hidden && peer->port == 0) needs.MarkProbes();  // as in CmIdNeeds
  return needs;
}

Needs LocalEndNeeds(const NeedsContext& context, const CmFacts& facts, const CmAddresses& id) {
  Needs needs;
  const grant::GrantedDevice device = facts.DeviceOf(context, id);
  needs.AddCopy(DeviceNeed(device));
  const std::optional<Endpoint> source = verbs::ParseSockaddr(verbs::BytesOf(id.src_addr));
  if (source && !source->IsAny()) needs.Append(SourceNeeds(context, source->gid));
  if (context.MustCollect(Key::kPkeys) && host::Port(device, id.port_num).MayBeInfiniBand()) {
    needs.Add({.key = Key::kPkeys, .value = be16toh(id.pkey)});
  }
  return needs;
}

Needs SourceNeeds(const NeedsContext& context, const CmFacts& facts, verbs::Bytes sockaddr,
                  const std::optional<Endpoint>& peer) {
  const std::optional<Endpoint> source = verbs::ParseSockaddr(sockaddr);
  if (!source || source->IsAny()) return {};
  // A bind cannot be undone, so another id is bound first, to see which device it would get.
  CmAddresses bound{};
  Needs failed;
  failed.Fail(facts.TryBind(sockaddr, bound));
  if (failed.failure() != 0) return failed;
  Needs needs = LocalEndNeeds(context, facts, bound);
  // Libraries bind to each address of the host in turn, to find those that have a device, and with
  // a hidden device an address has none. Any other refusal is reported, as it may be a client's.
  const bool only_looks = facts.DeviceOf(context, bound).hidden
                              ? !peer || peer->port == 0
                              : !peer && source->port == 0 && context.Passes(needs);
  if (only_looks) needs.MarkProbes();
  return needs;
}

Needs OptionNeeds(const NeedsContext& context, const CmFacts& facts, const Request& request,
                  const CmAddresses& id) {
  Needs needs;
  const verbs::Bytes value = request.FindAttribute(UVERBS_ATTR_UHW_IN)->payload;
  if (SetsTypeOfService(request)) {
    needs.Add({.key = Key::kTrafficClasses, .value = verbs::Load<uint8_t>(value)});
  }
  if (OptionOf(request).level != RDMA_OPTION_IB) return needs;
  // An RDMA_OPTION_IB option replaces the route, whatever address was resolved.
  if (id.port_num == 0) {
    needs.Fail(-EINVAL);
    return needs;
  }
  const host::Port port(facts.DeviceOf(context, id), id.port_num);
  for (size_t at = 0; at < value.size(); at += sizeof(verbs::PathRecord)) {
    const auto record = verbs::Load<verbs::PathRecord>(value, at);
    const verbs::Path path = {.dgid = record.dgid,
                              .dlid = be16toh(record.dlid),
                              .traffic_class = record.traffic_class,
                              .service_level = record.service_level()};
    needs.Append(PathNeeds(context, port, path, record.sgid));
    needs.Add({.key = Key::kPkeys, .value = be16toh(record.pkey)});
  }
  return needs;
}

Needs IwarpNeeds(const NeedsContext& context, const CmFacts& facts, const Request& request,
                 uint32_t number, const CmAddresses& id) {
  Needs needs;
  const bool on_iwarp = id.port_num != 0 && facts.DeviceOf(context, id).iwarp;
  // iWARP has no path in modify_qp, so an id that was given no type of service would go unchecked.
  // An accepted connection has its listener's.
  if (request.Is(CmKey(RDMA_USER_CM_CMD_CONNECT)) || request.Is(CmKey(RDMA_USER_CM_CMD_LISTEN))) {
    const auto granted_iwarp = [](const grant::GrantedDevice& one) {
      return !one.hidden && one.iwarp;
    };
    const bool iwarp =
        id.port_num != 0 ? on_iwarp : std::ranges::any_of(context.grant.Present(), granted_iwarp);
    if (iwarp && !facts.HasTypeOfService(number)) needs.Add({.key = Key::kTrafficClasses});
  }
  // iWARP connects whichever QP on the device has this number, even another tenant's.
  const std::optional<uint64_t> given = request.Number(Role::kQpNumber);
  if (!given || !on_iwarp) return needs;
  const auto qp = static_cast<uint32_t>(*given & 0xffffff);
  // The kernel makes the QP ready, with no modify_qp that would be judged.
  if (context.has_changed) needs.Add({.key = Key::kQpTypes, .value = policy::kRc});
  if (!facts.OwnsQp(id, qp)) needs.Add({.key = Key::kForeignQp, .value = qp});
  needs.Append(TcpPeerNeeds(context, id));
  return needs;
}

// The needs of using an id in its present state.
Needs UseNeeds(const NeedsContext& context, const CmFacts& facts, const Request& request,
               uint32_t number) {
  Needs needs;
  const auto* use =
      std::ranges::find(kIdUses, request.command->key.id, &std::pair<uint32_t, IdUse>::first);
  if (use == kIdUses.end()) return needs;
  CmAddresses id{};
  needs.Fail(facts.Query(number, id));
  // Resolution may be under way, and could give the id any device before the command runs.
  if (needs.failure() == 0 && use->second == IdUse::kSends && id.port_num == 0) needs.Fail(-EINVAL);
  if (needs.failure() != 0) return needs;
  if (use->second == IdUse::kSetsOption) return OptionNeeds(context, facts, request, id);
  if (use->second == IdUse::kQueries) needs.Silence();
  needs.Append(CmIdNeeds(context, facts, id));
  if (use->second != IdUse::kQueries) needs.Append(IwarpNeeds(context, facts, request, number, id));
  return needs;
}

}  // namespace

grant::GrantedDevice CmFacts::DeviceOf(const NeedsContext& context, const CmAddresses& id) const {
  const uint64_t guid = be64toh(id.node_guid);
  if (!device_ || device_->first != id.ibdev_index || device_->second.guid != guid)
    device_.emplace(id.ibdev_index, context.grant.FindByGuid(guid, id.ibdev_index));
  return device_->second;
}

rdma_ucm_set_option OptionOf(const Request& request) {
  return verbs::Load<rdma_ucm_set_option>(request.FindAttribute(UVERBS_ATTR_CORE_IN)->payload);
}

Needs TcpPeerNeeds(const NeedsContext& context, const CmAddresses& id) {
  Needs needs;
  const std::optional<Endpoint> peer = verbs::ParseSockaddr(verbs::BytesOf(id.dst_addr));
  policy::Need need = {.key = Key::kPeers, .address = peer.value_or(Endpoint()).gid};
  if (!peer || context.peers == nullptr || context.layers.Allows(need)) return needs;
  const std::string own = context.peers->OwnNamesAtPort(*peer);
  need.self = policy::HasName(own, policy::kSelfPeers);
  Needs as_own = NamedPeerNeeds(context, need, own);
  if (!context.names_owners || context.layers.Allows(as_own.list()[0])) return as_own;
  const absl::StatusOr<std::string> asked = context.peers->AskNamesAtPort(*peer);
  if (!asked.ok()) AddUnanswered(context.layers, as_own.list()[0], asked.status(), needs);
  needs.Append(NamedPeerNeeds(context, need, own + asked.value_or("")));
  return needs;
}

bool WatchesCmIds(const NeedsContext& context) {
  return context.grant.restricted() || context.MustCollectPaths();
}

// Whose QP it is matters under any policy, and an iWARP device may appear at any time.
bool WatchesCmId(const NeedsContext& context, const Request& request) {
  return request.Number(Role::kHandle) && (WatchesCmIds(context) || request.Read(Role::kQpNumber));
}

bool SetsTypeOfService(const Request& request) {
  return request.Is(CmKey(RDMA_USER_CM_CMD_SET_OPTION)) &&
         OptionOf(request).level == RDMA_OPTION_ID &&
         OptionOf(request).optname == RDMA_OPTION_ID_TOS;
}

Needs CmNeeds(const NeedsContext& context, const CmFacts& facts, const Request& request) {
  Needs needs = FeatureNeeds(facts, request);
  // An earlier policy may have let the id listen or resolve.
  if (context.has_changed && request.Read(Role::kQpNumber)) needs.Add({.key = Key::kRdmaCm});
  const std::optional<uint64_t> id = request.Number(Role::kHandle);
  if (needs.failure() != 0 || !WatchesCmId(context, request)) return needs;
  const auto address = [&](Role role) { return request.Read(role).value_or(verbs::Bytes{}); };
  needs.Append(SourceNeeds(context, facts, address(Role::kSource),
                           verbs::ParseSockaddr(address(Role::kDestination))));
  if (needs.failure() != 0) return needs;
  needs.Append(DestinationNeeds(context, facts, address(Role::kDestination)));
  needs.Append(UseNeeds(context, facts, request, static_cast<uint32_t>(*id)));
  return needs;
}

bool MayQuery(const NeedsContext& context, const CmFacts& facts, uint32_t number) {
  CmAddresses id{};
  return !WatchesCmIds(context) ||
         (facts.Query(number, id) == 0 && context.Passes(CmIdNeeds(context, facts, id)));
}

std::vector<std::byte> SourceForLoopback(const NeedsContext& context, const CmFacts& facts,
                                         const Request& request) {
  const std::optional<verbs::Bytes> source = request.Read(Role::kSource);
  const std::optional<verbs::Bytes> destination = request.Read(Role::kDestination);
  if (!source || !destination || !context.grant.hides()) return {};
  const std::optional<Endpoint> from = verbs::ParseSockaddr(*source);
  const std::optional<Endpoint> to = verbs::ParseSockaddr(*destination);
  if (!to || !to->IsAny() || (from && !from->IsAny())) return {};
  for (std::vector<std::byte>& address :
       facts.LocalAddresses(verbs::Load<sa_family_t>(*destination))) {
    CmAddresses bound{};
    if (facts.TryBind(address, bound) != 0 || bound.port_num == 0 ||
        !context.Passes(LocalEndNeeds(context, facts, bound)))
      continue;
    verbs::Store(std::span(address).subspan(offsetof(sockaddr_in, sin_port)),
                 htobe16(from.value_or(Endpoint{}).port));
    return address;
  }
  return {};
}

Needs CmIdNeeds(const NeedsContext& context, const CmFacts& facts, const CmAddresses& id) {
  if (id.port_num == 0) return {};
  Needs needs = LocalEndNeeds(context, facts, id);
  // An id that is only bound has the wildcard here.
  const verbs::Bytes destination = verbs::BytesOf(id.dst_addr);
  const std::optional<Endpoint> peer = verbs::ParseSockaddr(destination);
  if (peer && !peer->IsAny()) needs.Append(DestinationNeeds(context, facts, destination));
  // Some libraries try the host's addresses by resolving them, with no port.
  const std::optional<Endpoint> source = verbs::ParseSockaddr(verbs::BytesOf(id.src_addr));
  if (peer && peer->port == 0 && source && peer->gid == source->gid &&
      facts.DeviceOf(context, id).hidden)
    needs.MarkProbes();
  return needs;
}

}  // namespace rdmashim::broker
