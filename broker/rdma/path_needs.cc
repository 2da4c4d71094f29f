#include "broker/rdma/path_needs.h"

#include <algorithm>

#include "policy/types.h"
#include "verbs/firmware.h"

namespace rdmashim::broker {
namespace {

using host::Port;
using policy::Key;
using policy::Needs;
using verbs::Gid;
using verbs::Role;

template <typename Predicate>
bool AnyGrantedPort(const grant::RdmaGrant& grant, Predicate predicate) {
  const auto any_of = [&](const std::vector<grant::GrantedDevice>& devices) {
    return std::ranges::any_of(devices, [&](const grant::GrantedDevice& device) {
      return !device.hidden && std::ranges::any_of(Port::AllOf(device), predicate);
    });
  };
  // Listing the devices afresh takes long, and is seldom needed.
  const bool settled = !grant.ExpectsMore() && grant.restricted() &&
                       std::ranges::all_of(grant.initial(), [](const auto& one) {
                         return one.hidden || host::IsUnchanged(one);
                       });
  return settled ? any_of(grant.initial()) : any_of(grant.Present());
}

policy::Value ReadOwnAddresses(const grant::RdmaGrant& grant) {
  policy::Draft draft;
  AnyGrantedPort(grant, [&](const Port& port) {
    for (const Gid& gid : port.Gids()) draft.addresses.emplace_back(gid, gid);
    if (const auto lids = port.MayBeInfiniBand() ? port.Lids() : std::nullopt)
      draft.numbers.emplace_back(*lids);
    return false;
  });
  return std::move(draft).Finish();
}

bool WasRecentlyOwn(const NeedsContext& context, const policy::Need& peer) {
  constexpr std::chrono::seconds kLongestKept(10);
  RecentAddresses& recent = *context.recent;
  const auto now = std::chrono::steady_clock::now();
  MutexLock lock(recent.mutex);
  if (!recent.read_at || now - *recent.read_at > kLongestKept) {
    if (recent.read_at) recent.read_at = now;  // the other threads make do meanwhile
    lock.unlock();
    policy::Value addresses = ReadOwnAddresses(context.grant);
    lock.lock();
    recent.addresses = std::move(addresses);
    recent.read_at = now;
  }
  return policy::TypeOf(Key::kPeers).allows(recent.addresses, peer);
}

// A path mostly leads back to its own port, if to any, so that is asked first. If it is not
// granted, the command is refused for its device.
Needs GidNeeds(const NeedsContext& context, const Gid& gid, const std::optional<Gid>& source = {}) {
  const policy::Need peer = {.key = Key::kPeers, .address = gid};
  return PeerNeeds(context, peer, [&] {
    return (source == gid && gid != Gid{}) || IsOfGrantedPort(context, peer);
  });
}

Needs LidNeeds(const NeedsContext& context, uint16_t lid, const Port* own = nullptr) {
  const policy::Need peer = {.key = Key::kPeers, .value = lid};
  return PeerNeeds(
      context, peer, [&] { return IsOfGrantedPort(context, peer, own); }, own);
}

Needs DevicePathNeeds(const NeedsContext& context, const host::RdmaDevice& device,
                      const verbs::Path& path) {
  const Port port(device, path.port);
  std::optional<Gid> source;
  const auto far = std::ranges::find(context.far_ends, path, &FarEnd::path);
  if (far != context.far_ends.end()) source = far->source_gid;  // it has just been read
  if (path.is_global && !source) source = context.GidByFile(path.port, path.sgid_index);
  if (path.is_global && !source) source = port.GidAt(path.sgid_index).value_or(Gid{});
  return PathNeeds(context, port, path, source);
}

// A later command can move the QP to another port and keep the index, which may name another
// partition there. So the index must be allowed on every port.
Needs PkeyNeeds(const NeedsContext& context, const host::RdmaDevice& device, uint16_t index) {
  Needs needs;
  if (!context.MustCollect(Key::kPkeys)) return needs;
  const std::vector<Port> ports = Port::AllOf(device);
  if (ports.empty()) needs.Add({.key = Key::kPkeys});
  for (const Port& port : ports) {
    needs.Add({.key = Key::kPkeys, .value = port.PkeyAt(index).value_or(0)});
  }
  return needs;
}

policy::Need TrafficClassNeed(const NeedsContext& context, const verbs::Path& path) {
  policy::Need need = {.key = Key::kTrafficClasses, .value = path.traffic_class};
  for (policy::Need other = need; path.only_dscp && other.value <= (need.value | 3);
       ++other.value) {
    if (context.layers.Allows(other)) return other;
  }
  return need;
}

void AddRemoteRights(Needs& needs, uint32_t rights) {
  for (const policy::Word& right : policy::kRemoteRights) {
    if ((rights & right.value) != 0) needs.Add({.key = Key::kRemoteAccess, .value = right.value});
  }
}

Needs NeedsOnLink(const NeedsContext& context, const host::Port& port,
                  const verbs::FirmwarePath& given, verbs::Link link) {
  const bool infiniband = link == verbs::Link::kInfiniBand;
  const verbs::Path path = given.On(link);
  std::optional<verbs::Gid> source;
  if (given.sgid_index && (path.is_global || !given.has_destination)) {
    source = port.GidAt(path.sgid_index).value_or(verbs::Gid{});
  }
  Needs needs;
  // The field of the other version of RoCE.
  if (link == verbs::Link::kRoceV2 && given.traffic_class.value_or(0) != 0) {
    needs.Add(TrafficClassNeed(context, given.On(verbs::Link::kRoceV1)));
  }
  if (link == verbs::Link::kRoceV1 &&
      (given.traffic_class ? given.dscp.value_or(0) != 0 : given.dscp.has_value())) {
    needs.Add(TrafficClassNeed(context, given.On(verbs::Link::kRoceV2)));
  }
  if (given.has_destination) {
    needs.Append(PathNeeds(context, port, path, source));
    return needs;
  }
  if (source) needs.Append(SourceNeeds(context, *source));
  if (path.only_dscp ? given.dscp : given.traffic_class) needs.Add(TrafficClassNeed(context, path));
  if (infiniband ? given.service_level : given.priority) {
    needs.Add({.key = Key::kServiceLevels, .value = path.service_level});
  }
  return needs;
}

// Firmware may keep the port of an earlier command, so the path must be allowed on every port.
Needs FirmwarePathNeeds(const NeedsContext& context, const host::RdmaDevice& device,
                        const verbs::FirmwarePath& path) {
  Needs needs;
  if (path.pkey_index) needs.Append(PkeyNeeds(context, device, *path.pkey_index));
  std::vector<host::Port> ports = host::Port::AllOf(device);
  if (ports.empty()) ports.emplace_back(device, 1);
  for (const host::Port& port : ports) {
    if (port.MayBeInfiniBand())
      needs.Append(NeedsOnLink(context, port, path, verbs::Link::kInfiniBand));
    if (!port.IsInfiniBand())
      needs.Append(NeedsOnLink(context, port, path, RoceVersionOf(port, path)));
  }
  return needs;
}

// `names` are those of the owners who may be there. See PeerNeeds for `is_self`.
bool IsSelf(const NeedsContext& context, const policy::Need& peer, std::string_view names,
            absl::FunctionRef<bool()> is_self) {
  policy::Need named = peer;
  named.names = names;
  // A job's own QP on another node is "self" by its owner, and only a search of every port's whole
  // table rules its address out. That is too dear where the owner's name is enough.
  const bool is_named = context.names_owners && !names.empty() && context.layers.Allows(named);
  if (!context.collects_all_needs && (is_named || context.layers.Allows(peer))) return false;
  return (is_named ? WasRecentlyOwn(context, peer) : is_self()) &&
         !(peer.address && IsAnothersAddress(context, *peer.address));
}

Needs OnlyNeed(const policy::Need& need) {
  Needs needs;
  needs.Add(need);
  return needs;
}

// The command names a QP, whose owner has been looked for.
Needs OwnerOfQpNeeds(const NeedsContext& context, policy::Need peer, const FarEnd& far,
                     absl::FunctionRef<bool()> is_self) {
  const std::optional<std::string> names = context.peers->NamesOf(far);
  if (!names) return OnlyNeed(peer);
  peer.self = policy::HasName(*names, policy::kSelfPeers) && IsSelf(context, peer, *names, is_self);
  return NamedPeerNeeds(context, peer, *names);
}

// The command names no QP, so any owner at the address will do. The agent is asked only if what it
// has told already is not enough.
Needs OwnersAtAddressNeeds(const NeedsContext& context, policy::Need peer,
                           const control::Address& address, absl::FunctionRef<bool()> is_self) {
  std::string known = context.peers->KnownNamesAt(address);
  peer.self = IsSelf(context, peer, known, is_self);
  // With no agent, no owner is known at another's address.
  if (context.layers.Allows(peer) || (!peer.self && !context.peers->HasAgent()))
    return OnlyNeed(peer);
  if (peer.self) known.insert(0, context.peers->OwnNames());
  Needs by_known = NamedPeerNeeds(context, peer, known);
  if (context.layers.Allows(by_known.list()[0])) return by_known;
  const absl::StatusOr<std::string> asked = context.peers->AskNamesAt(address);
  Needs needs;
  if (!asked.ok()) AddUnanswered(context.layers, by_known.list()[0], asked.status(), needs);
  needs.Append(NamedPeerNeeds(context, peer, known + asked.value_or("")));
  return needs;
}

}  // namespace

bool IsAnothersAddress(const NeedsContext& context, const Gid& address) {
  return context.layers.Refuses({.key = Key::kSources, .address = address}) ||
         (context.peers != nullptr && context.peers->IsForeign(address));
}

bool IsOfGrantedPort(const NeedsContext& context, const policy::Need& peer, const Port* first) {
  // Ruling a peer out takes every port's whole table, which is too dear for a mere mark in the log.
  if (context.layers.Allows(peer)) return WasRecentlyOwn(context, peer);
  const auto has = [&](const Port& port) {
    return peer.address ? port.HasGid(*peer.address)
                        : port.HasLid(static_cast<uint16_t>(peer.value));
  };
  const auto first_has = [&] {
    return context.file == nullptr || peer.address
               ? has(*first)
               : context.file->port_events().HasLid(*first, static_cast<uint16_t>(peer.value));
  };
  return (first != nullptr && first_has()) || AnyGrantedPort(context.grant, has);
}

Needs NamedPeerNeeds(const NeedsContext& context, policy::Need peer, const std::string& names) {
  Needs needs;
  const policy::Need by_address = {.key = peer.key, .value = peer.value, .address = peer.address};
  // A log tells an owner's names only where a rule rests on them. An empty one tells of a stranger.
  if ((context.names_owners || !peer.self) && !context.layers.Allows(by_address)) {
    peer.names = context.names_owners && !names.empty() ? std::string_view(names) : "\n";
    peer.job = policy::HasName(peer.names, policy::kJobPeers);
  }
  needs.AddCopy(peer);
  return needs;
}

Needs PeerNeeds(const NeedsContext& context, policy::Need peer, absl::FunctionRef<bool()> is_self,
                const Port* port) {
  if (!context.MustCollect(Key::kPeers)) return {};
  const auto far = std::ranges::find_if(context.far_ends, [&](const FarEnd& one) {
    return peer.address ? one.aim.peer == control::Address{*peer.address}
                        : one.aim.peer.lid != 0 && one.path.dlid == peer.value;
  });
  if (far != context.far_ends.end()) return OwnerOfQpNeeds(context, peer, *far, is_self);
  const bool is_group = peer.address ? (*peer.address)[0] == 0xff : port == nullptr;
  if (is_group || !context.names_owners || context.layers.Allows(peer)) {
    peer.self = IsSelf(context, peer, "", is_self);
    return OnlyNeed(peer);
  }
  const control::Address address =
      peer.address
          ? control::Address{*peer.address}
          : tenancy::AsPeer({port->GidAt(0).value_or(Gid{}), static_cast<uint16_t>(peer.value)});
  return OwnersAtAddressNeeds(context, peer, address, is_self);
}

Needs FarEndNeeds(const NeedsContext& context, const Qp& qp) {
  Needs needs;
  const NeedsContext of_qp = context.With(qp.far_ends);
  for (const FarEnd& far : of_qp.far_ends) {
    needs.Append(far.aim.peer.lid != 0 ? LidNeeds(of_qp, far.path.dlid)
                                       : GidNeeds(of_qp, far.aim.peer.gid, far.source_gid));
  }
  if (qp.firmware_number) needs.PutOnlyTo(context.layers, context.layers.JudgingFirmware());
  return needs;
}

Needs SourceNeeds(const NeedsContext& context, const Gid& source) {
  Needs needs;
  needs.Add({.key = Key::kSources, .address = source});
  if (context.has_own_sources && context.peers->IsForeign(source))
    needs.Add({.key = Key::kForeignSource});
  return needs;
}

Needs PathNeeds(const NeedsContext& context, const Port& port, const verbs::Path& path,
                const std::optional<Gid>& source) {
  Needs needs;
  // InfiniBand switches go by LID, and only a router goes by GID. Elsewhere a LID means nothing.
  const bool by_lid = port.MayBeInfiniBand();
  // DC and UD QPs are made ready with no peer. Where they are allowed, that needs none.
  const bool has_peer =
      path.dlid != 0 || path.dgid != Gid{} ||
      context.layers.Refuses({.key = Key::kQpTypes, .value = policy::kDriverType | policy::kUd});
  if (has_peer && by_lid) needs.Append(LidNeeds(context, path.dlid, &port));
  if (has_peer &&
      (!by_lid || !port.IsInfiniBand() || (source && !verbs::SameSubnet(*source, path.dgid)))) {
    needs.Append(GidNeeds(context, path.dgid, source));
  }
  // Libraries leave the GID index and the traffic class of such a QP at 0, as it uses neither.
  if (source && (has_peer || path.sgid_index != 0)) needs.Append(SourceNeeds(context, *source));
  if (source && (has_peer || path.traffic_class != 0)) needs.Add(TrafficClassNeed(context, path));
  needs.Add({.key = Key::kServiceLevels, .value = path.service_level});
  return needs;
}

Needs PathNeeds(const NeedsContext& context, const verbs::Request& request,
                const host::RdmaDevice& device) {
  Needs needs;
  if (!context.MustCollectPaths()) return needs;

  request.ForEach(Role::kPath, [&](const verbs::Param& param, verbs::Bytes value) {
    needs.Append(DevicePathNeeds(context, device, verbs::ParsePath(param, value)));
  });
  request.ForEach(Role::kPkeyIndex, [&](const verbs::Param& /*param*/, verbs::Bytes value) {
    needs.Append(PkeyNeeds(context, device, verbs::Load<uint16_t>(value)));
  });

  if (const std::optional<verbs::Bytes> group = request.Read(Role::kGroupGid)) {
    needs.Append(GidNeeds(context, verbs::Load<Gid>(*group)));
    const std::vector<Port> ports = Port::AllOf(device);
    if (ports.empty() || std::ranges::any_of(ports, &Port::MayBeInfiniBand)) {
      needs.Append(
          LidNeeds(context, static_cast<uint16_t>(request.Number(Role::kGroupLid).value_or(0))));
    }
  }
  return needs;
}

Needs QpNeeds(const NeedsContext& context, const Qp& whole, uint32_t types_made,
              const host::RdmaDevice& device) {
  const QpSettings& qp = whole.settings;
  Needs needs;
  const uint32_t types = device.iwarp ? policy::kRc : qp.types;
  needs.Add(
      {.key = Key::kQpTypes, .value = (types & types_made) != 0 ? types & types_made : types});
  AddRemoteRights(needs, policy::RightsOf(qp.access));
  for (const auto& path : {qp.path, qp.alternate_path}) {
    if (path && context.MustCollectPaths())
      needs.Append(DevicePathNeeds(context.With(whole.far_ends), device, *path));
  }
  for (const auto& index : {qp.pkey_index, qp.alternate_pkey_index}) {
    if (index) needs.Append(PkeyNeeds(context, device, *index));
  }
  if (!whole.firmware_number) return needs;
  needs.PutOnlyTo(context.layers, context.layers.JudgingFirmware());
  needs.Add({.key = Key::kDevx, .value = policy::kDevxVetted});
  return needs;
}

Needs FirmwareNeeds(const NeedsContext& context, const verbs::Request& request,
                    const host::RdmaDevice& device) {
  Needs needs;
  const std::optional<verbs::Inbox> inbox = verbs::Inbox::Of(request);
  if (!inbox) return needs;
  if (inbox->qp_type) needs.Add({.key = Key::kQpTypes, .value = policy::TypeOfQp(*inbox->qp_type)});
  AddRemoteRights(needs, inbox->access);
  for (const verbs::FirmwarePath& path : inbox->paths) {
    if (context.MustCollectPaths()) needs.Append(FirmwarePathNeeds(context, device, path));
  }
  needs.PutOnlyTo(context.layers, context.layers.JudgingFirmware());
  return needs;
}

}  // namespace rdmashim::broker
