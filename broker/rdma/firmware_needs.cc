#include "broker/rdma/firmware_needs.h"

#include "broker/rdma/path_needs.h"
#include "verbs/firmware.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using policy::Needs;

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
  if (source) needs.Add({.key = Key::kSources, .address = source});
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

}  // namespace

Needs FirmwareNeeds(const NeedsContext& context, const verbs::Request& request,
                    const host::RdmaDevice& device) {
  Needs needs;
  const std::optional<verbs::Inbox> inbox = verbs::Inbox::Of(request);
  if (!inbox) return needs;
  if (inbox->qp_type) needs.Add({.key = Key::kQpTypes, .value = policy::TypeOfQp(*inbox->qp_type)});
  for (const policy::Word& right : policy::kRemoteRights) {
    if ((inbox->access & right.value) != 0)
      needs.Add({.key = Key::kRemoteAccess, .value = right.value});
  }
  for (const verbs::FirmwarePath& path : inbox->paths) {
    if (context.MustCollectPaths()) needs.Append(FirmwarePathNeeds(context, device, path));
  }
  needs.PutOnlyTo(context.layers, context.layers.JudgingFirmware());
  return needs;
}

}  // namespace rdmashim::broker
