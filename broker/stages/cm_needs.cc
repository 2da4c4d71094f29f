#include "broker/stages/cm_needs.h"

#include <endian.h>

#include <algorithm>

#include "base/credentials.h"
#include "broker/stages/path_needs.h"
#include "host/netlink.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using verbs::Endpoint;
using verbs::Request;
using verbs::Role;
using Addresses = rdma_ucm_query_addr_resp;

enum class IdUse : uint8_t {
  kSends,  // through the id's device, which it must have
  kListens,
  kShows,  // librdmacm asks after an event, and drops the event or reports it as failed if refused
  kRoutes,
};

// An id that the policy refuses can still be rejected, moved and destroyed.
constexpr auto kIdUses = std::to_array<std::pair<uint32_t, IdUse>>({
    {RDMA_USER_CM_CMD_RESOLVE_ROUTE, IdUse::kSends},
    {RDMA_USER_CM_CMD_CONNECT, IdUse::kSends},
    {RDMA_USER_CM_CMD_ACCEPT, IdUse::kSends},
    {RDMA_USER_CM_CMD_JOIN_IP_MCAST, IdUse::kSends},
    {RDMA_USER_CM_CMD_JOIN_MCAST, IdUse::kSends},
    {RDMA_USER_CM_CMD_LISTEN, IdUse::kListens},
    {RDMA_USER_CM_CMD_QUERY, IdUse::kShows},
    {RDMA_USER_CM_CMD_QUERY_ROUTE, IdUse::kShows},
    {RDMA_USER_CM_CMD_SET_OPTION, IdUse::kRoutes},
});

// struct ib_path_rec_data, with the record as it travels: big-endian.
struct PathRecord {
  uint32_t flags;
  uint32_t reserved;
  uint64_t service_id;
  verbs::Gid dgid;
  verbs::Gid sgid;
  uint16_t dlid;
  uint16_t slid;
  uint32_t flow_and_hops;
  uint8_t traffic_class;
  uint8_t paths;
  uint16_t pkey;
  uint16_t qos_and_service_level;
  std::array<uint8_t, 10> rest;
};
static_assert(sizeof(PathRecord) == sizeof(ib_path_rec_data));

grant::GrantedDevice DeviceOf(const Vetting& vetting, const Addresses& id) {
  return vetting.call().sandbox.config.grant.rdma.FindByGuid(be64toh(id.node_guid));
}

void RequireDestination(Vetting& vetting, verbs::Bytes sockaddr) {
  const std::optional<Endpoint> peer = verbs::ParseSockaddr(sockaddr);
  if (!peer) return;
  RequirePeer(vetting, {.key = Key::kPeers, .address = peer->gid}, [&] {
    // An address is a port's own if it can be bound there. On InfiniBand and iWARP no GID says so.
    Addresses bound{};
    return peer->IsAny() || (CmChannel::TryBind(sockaddr, bound) == 0 && bound.port_num != 0 &&
                             DeviceOf(vetting, bound).granted);
  });
}

void RequireLocalEnd(Vetting& vetting, const Addresses& id) {
  const grant::GrantedDevice device = DeviceOf(vetting, id);
  vetting.RequireDevice(device);
  const std::optional<Endpoint> source = verbs::ParseSockaddr(verbs::BytesOf(id.src_addr));
  if (source && !source->IsAny()) vetting.Require({.key = Key::kSources, .address = source->gid});
  if (vetting.Cares(Key::kPkeys) && host::Port(device, id.port_num).MayBeInfiniBand()) {
    vetting.Require({.key = Key::kPkeys, .value = be16toh(id.pkey)});
  }
}

Result RequireSource(Vetting& vetting) {
  const verbs::Bytes sockaddr = vetting.request().Read(Role::kSource).value_or(verbs::Bytes{});
  const std::optional<Endpoint> source = verbs::ParseSockaddr(sockaddr);
  if (!source || source->IsAny()) return 0;
  // A bind cannot be undone, so it is rehearsed.
  Addresses bound{};
  if (const Result result = CmChannel::TryBind(sockaddr, bound); result != 0) return result;
  RequireLocalEnd(vetting, bound);
  return 0;
}

rdma_ucm_set_option OptionOf(const Request& request) {
  return verbs::Load<rdma_ucm_set_option>(request.FindAttribute(UVERBS_ATTR_CORE_IN)->payload);
}

Result RequireOption(Vetting& vetting, const Addresses& id) {
  const Request& request = vetting.request();
  const verbs::Bytes value = request.FindAttribute(UVERBS_ATTR_UHW_IN)->payload;
  if (SetsTypeOfService(request)) {
    vetting.Require({.key = Key::kTrafficClasses, .value = verbs::Load<uint8_t>(value)});
  }
  if (OptionOf(request).level != RDMA_OPTION_IB) return 0;
  // This replaces the route, whatever address was resolved.
  if (id.port_num == 0) return -EINVAL;
  const host::Port port(DeviceOf(vetting, id), id.port_num);
  for (size_t at = 0; at < value.size(); at += sizeof(PathRecord)) {
    const auto record = verbs::Load<PathRecord>(value, at);
    const verbs::Path path = {
        .dgid = record.dgid,
        .dlid = be16toh(record.dlid),
        .traffic_class = record.traffic_class,
        .service_level = static_cast<uint8_t>(be16toh(record.qos_and_service_level) & 0xf)};
    RequirePath(vetting, port, path, record.sgid);
    vetting.Require({.key = Key::kPkeys, .value = be16toh(record.pkey)});
  }
  return 0;
}

// iWARP has no path in modify_qp, so an id that was given no type of service would go unchecked. An
// accepted connection has its listener's.
void RequireDefaultClass(Vetting& vetting, uint32_t number, const Addresses& id) {
  const Request& request = vetting.request();
  if (!request.Is(verbs::CmKey(RDMA_USER_CM_CMD_CONNECT)) &&
      !request.Is(verbs::CmKey(RDMA_USER_CM_CMD_LISTEN))) {
    return;
  }
  Sandbox& sandbox = vetting.call().sandbox;
  const bool iwarp = id.port_num != 0 ? DeviceOf(vetting, id).iwarp
                                      : std::ranges::any_of(sandbox.config.grant.rdma.initial(),
                                                            [](const grant::GrantedDevice& device) {
                                                              return device.granted && device.iwarp;
                                                            });
  const std::lock_guard lock(sandbox.classed_ids_mutex);
  if (iwarp && !sandbox.classed_ids.contains(number)) {
    vetting.Require({.key = Key::kTrafficClasses});
  }
}

// iWARP connects whichever QP on the device has this number, whoever made it.
void RequireOwnQp(Vetting& vetting, const Addresses& id) {
  const std::optional<uint64_t> given = vetting.request().Number(Role::kQpNumber);
  if (!given || !DeviceOf(vetting, id).iwarp) return;
  const uint32_t number = *given & 0xffffff;
  const absl::StatusOr<Credentials> creator =
      Credentials::Read(host::QpCreator(id.ibdev_index, id.port_num, number).value_or(0));
  const auto sessions = vetting.call().sandbox.sessions.All();
  if (!creator.ok() || std::ranges::count(sessions, creator->process, &Session::process) == 0) {
    vetting.Require({.key = Key::kForeignQp, .value = number});
  }
}

}  // namespace

bool SetsTypeOfService(const Request& request) {
  return request.Is(verbs::CmKey(RDMA_USER_CM_CMD_SET_OPTION)) &&
         OptionOf(request).level == RDMA_OPTION_ID &&
         OptionOf(request).optname == RDMA_OPTION_ID_TOS;
}

bool WatchesCm(const Config& config) {
  return config.grant.rdma.restricted() || config.policy.ListsAddressesOrNumbers() ||
         config.sees_all() ||
         std::ranges::any_of(config.grant.rdma.initial(), &host::RdmaDevice::iwarp);
}

void RequireForId(Vetting& vetting, const Addresses& id) {
  if (id.port_num == 0) return;
  RequireLocalEnd(vetting, id);
  // An id that is only bound has the wildcard here.
  const verbs::Bytes destination = verbs::BytesOf(id.dst_addr);
  const std::optional<Endpoint> peer = verbs::ParseSockaddr(destination);
  if (peer && !peer->IsAny()) RequireDestination(vetting, destination);
}

Result RequireForCommand(Vetting& vetting, CmChannel channel) {
  const Request& request = vetting.request();
  if (const Result result = RequireSource(vetting); result != 0) return result;
  RequireDestination(vetting, request.Read(Role::kDestination).value_or(verbs::Bytes{}));

  const auto* use =
      std::ranges::find(kIdUses, request.command->key.id, &std::pair<uint32_t, IdUse>::first);
  if (use == kIdUses.end()) return 0;
  Addresses id{};
  const auto number = static_cast<uint32_t>(request.Number(Role::kHandle).value_or(0));
  const Result found = channel.Query(number, id);
  if (found != 0) return found;
  if (use->second == IdUse::kRoutes) return RequireOption(vetting, id);
  // Resolution may be under way, and could give it any device before the command runs.
  if (use->second == IdUse::kSends && id.port_num == 0) return -EINVAL;
  if (use->second == IdUse::kShows) vetting.Silence();
  RequireForId(vetting, id);
  RequireDefaultClass(vetting, number, id);
  RequireOwnQp(vetting, id);
  return 0;
}

}  // namespace rdmashim::broker
