#include "broker/stages/path_needs.h"

#include <algorithm>

namespace rdmashim::broker {
namespace {

using host::Port;
using policy::Key;
using policy::Need;
using verbs::Gid;
using verbs::Role;

template <typename Predicate>
bool AnyGrantedPort(const Vetting& vetting, Predicate predicate) {
  return std::ranges::any_of(
      vetting.call().sandbox.config.grant.rdma.initial(), [&](const grant::GrantedDevice& device) {
        return device.granted && std::ranges::any_of(Port::AllOf(device), predicate);
      });
}

void RequireGid(Vetting& vetting, const Gid& gid) {
  RequirePeer(vetting, {.key = Key::kPeers, .address = gid}, [&] {
    return AnyGrantedPort(vetting, [&](const Port& port) { return port.HasGid(gid); });
  });
}

void RequireLid(Vetting& vetting, uint16_t lid) {
  RequirePeer(vetting, {.key = Key::kPeers, .value = lid}, [&] {
    return AnyGrantedPort(vetting, [&](const Port& port) { return port.HasLid(lid); });
  });
}

bool SameSubnet(const Gid& one, const Gid& other) {
  return std::equal(one.begin(), one.begin() + sizeof(Gid) / 2, other.begin());
}

}  // namespace

void RequirePeer(Vetting& vetting, Need peer, const std::function<bool()>& is_self) {
  if (!vetting.Cares(Key::kPeers)) return;
  const Config& config = vetting.call().sandbox.config;
  // An address of the port that `sources` withholds is another tenant's, and so not "self".
  const bool ours =
      !peer.address || config.policy.Allows({.key = Key::kSources, .address = peer.address});
  if (ours && (config.sees_all() || !config.policy.Allows(peer))) peer.self = is_self();
  vetting.Require(peer);
}

void RequirePath(Vetting& vetting, const Port& port, const verbs::Path& path,
                 const std::optional<Gid>& source) {
  // InfiniBand switches go by LID, and only a router goes by GID. Elsewhere a LID means nothing.
  const bool by_lid = port.MayBeInfiniBand();
  if (by_lid) RequireLid(vetting, path.dlid);
  if (!by_lid || !port.IsInfiniBand() || (source && !SameSubnet(*source, path.dgid))) {
    RequireGid(vetting, path.dgid);
  }
  if (source) {
    vetting.Require({.key = Key::kSources, .address = source});
    vetting.Require({.key = Key::kTrafficClasses, .value = path.traffic_class});
  }
  vetting.Require({.key = Key::kServiceLevels, .value = path.service_level});
}

void RequirePaths(Vetting& vetting, const host::RdmaDevice& device) {
  const Config& config = vetting.call().sandbox.config;
  if (!config.policy.ListsAddressesOrNumbers() && !config.sees_all()) return;
  const verbs::Request& request = vetting.request();

  request.ForEach(Role::kPath, [&](const verbs::Param& param, verbs::Bytes value) {
    const verbs::Path path = verbs::ParsePath(param, value);
    const Port port(device, path.port);
    std::optional<Gid> source;
    if (path.is_global) source = port.GidAt(path.sgid_index).value_or(Gid{});
    RequirePath(vetting, port, path, source);
  });

  // A later command can move the QP to another port, and keep the index. So it must do on them all.
  request.ForEach(Role::kPkeyIndex, [&](const verbs::Param& /*param*/, verbs::Bytes value) {
    if (!vetting.Cares(Key::kPkeys)) return;
    const std::vector<Port> ports = Port::AllOf(device);
    if (ports.empty()) vetting.Require({.key = Key::kPkeys});
    for (const Port& port : ports) {
      vetting.Require(
          {.key = Key::kPkeys, .value = port.PkeyAt(verbs::Load<uint16_t>(value)).value_or(0)});
    }
  });

  if (const std::optional<verbs::Bytes> group = request.Read(Role::kGroupGid)) {
    RequireGid(vetting, verbs::Load<Gid>(*group));
    const std::vector<Port> ports = Port::AllOf(device);
    if (ports.empty() || std::ranges::any_of(ports, &Port::MayBeInfiniBand)) {
      RequireLid(vetting, static_cast<uint16_t>(request.Number(Role::kGroupLid).value_or(0)));
    }
  }
}

}  // namespace rdmashim::broker
