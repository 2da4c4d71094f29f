#include "broker/rdma/far_ends.h"

namespace rdmashim::broker {
namespace {

policy::LayerSet JudgingOf(const NeedsContext& context, const Qp& qp) {
  return qp.firmware_number ? context.layers.JudgingFirmware() : policy::kAllLayers;
}

}  // namespace

bool NeedsFarEnds(const NeedsContext& context, const Qp& qp) {
  return context.peers != nullptr && qp.IsLive() && qp.settings.path && qp.peer_qp &&
         (context.MustCollect(policy::Key::kPeers) || context.peers->Guards(context.layers));
}

FoundFarEnds FindFarEnds(const NeedsContext& context, const Qp& qp, const host::RdmaDevice& device,
                         std::optional<uint32_t> vouched_number, FarEndsUse use,
                         const Peers::InContext& in_context) {
  FoundFarEnds found;
  FarEnds far_ends;
  const policy::LayerSet judging = JudgingOf(context, qp);
  for (const std::optional<verbs::Path>& given : {qp.settings.path, qp.settings.alternate_path}) {
    if (!given || (given->dlid == 0 && given->dgid == verbs::Gid{})) continue;
    std::vector<unsigned> ports = {given->port};
    // Firmware may keep the port of an earlier command.
    if (qp.firmware_number) {
      ports.clear();
      for (const host::Port& port : host::Port::AllOf(device)) ports.push_back(port.number());
    }
    for (const unsigned port : ports) {
      verbs::Path path = *given;
      path.port = static_cast<uint8_t>(port);
      const FarEnd& far = far_ends.emplace_back(context.peers->Connect(
          {.layers = context.layers,
           .judging = judging,
           .device = device,
           .path = path,
           .source = context.GidByFile(port, path.is_global ? path.sgid_index : 0),
           .peer_qp = *qp.peer_qp,
           .number = qp.firmware_number ? qp.firmware_number : qp.number,
           .firmware_has_said = vouched_number && vouched_number == qp.firmware_number,
           .unlisted_program = qp.firmware_number ? qp.owner->identity.process : 0,
           .only_looks = use == FarEndsUse::kOnlyLook || judging == 0,
           .marks_self = context.collects_all_needs,
           .has_own_sources = context.has_own_sources,
           .names_owners = context.names_owners,
           .in_context = in_context},
          found.needs));
      found.lacks_hold |= !far.hold && use == FarEndsUse::kHold && judging != 0 &&
                          context.peers->Guards(context.layers);
      if (far.hold && !found.uses.emplace_back(context.peers->holds().Use(far.aim)))
        found.needs.Add({.key = policy::Key::kHeldQp, .value = *qp.peer_qp});
    }
  }
  found.far_ends = std::make_shared<const FarEnds>(std::move(far_ends));
  return found;
}

}  // namespace rdmashim::broker
