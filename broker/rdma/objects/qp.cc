#include "broker/rdma/objects/qp.h"

#include "policy/rules.h"

namespace rdmashim::broker {

void WithdrawFromLearning(const Owner& owner, uint32_t type, const host::RdmaDevice& device) {
  owner.auditor->Withdraw({.key = policy::Key::kQpTypes, .value = type});
  owner.auditor->Withdraw({.key = policy::Key::kDevices, .device = device.name});
}

bool IsModifyQp(const verbs::Request& request) {
  return request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_MODIFY_QP)) ||
         request.Is(verbs::ExtendedKey(IB_USER_VERBS_EX_CMD_MODIFY_QP));
}

void Qp::Modify(const verbs::Request& request, bool rights_were_proposed) {
  const auto command =
      verbs::Load<ib_uverbs_modify_qp>(request.FindAttribute(UVERBS_ATTR_CORE_IN)->bytes());
  const auto has = [&](uint32_t bit) { return (command.attr_mask & bit) != 0; };
  const auto path = [](const ib_uverbs_qp_dest& dest) {
    return verbs::ParsePath({.name = "", .format = verbs::Format::kQpDest}, verbs::BytesOf(dest));
  };
  if (has(verbs::kQpState)) state = static_cast<verbs::QpState>(command.qp_state);
  if (state == verbs::QpState::kReset) {
    // An alternate path would have to be given again in order to be used again.
    settings.alternate_path.reset();
    settings.alternate_pkey_index.reset();
    far_ends.reset();
    latest.reset();
  }
  if (has(verbs::kQpAccessFlags))
    settings.access = rights_were_proposed ? 0 : command.qp_access_flags;
  if (has(verbs::kQpPkeyIndex)) settings.pkey_index = command.pkey_index;
  if (has(verbs::kQpAv)) {
    settings.path = path(command.dest);
    asked.reset();
  }
  if (has(verbs::kQpAltPath)) {
    settings.alternate_path = path(command.alt_dest);
    settings.alternate_pkey_index = command.alt_pkey_index;
  }
  if (has(verbs::kQpDestQpn)) peer_qp = command.dest_qp_num & verbs::kPsnMask;  // 24 bits too
  // rxe checks a mask against the QP's type only if it has the state.
  if (!type_is_certain && has(verbs::kQpState) && state == verbs::QpState::kRtr &&
      has(verbs::kQpAv) && has(verbs::kQpDestQpn)) {
    settings.types = (has(verbs::kQpMinRnrTimer) ? policy::kRc : policy::kUc) | policy::kXrc;
  }
  if (has(verbs::kQpPathMtu)) mtu = 128U << (command.path_mtu % 8);  // enum ib_mtu
  if (has(verbs::kQpSqPsn)) first.sent = command.sq_psn & verbs::kPsnMask;
  if (has(verbs::kQpRqPsn)) first.received = command.rq_psn & verbs::kPsnMask;
}

void Qp::Modify(const verbs::Inbox& inbox, const host::RdmaDevice& device) {
  // Firmware takes the peer's number only as the QP is made ready to receive.
  const bool takes_peer_qp = inbox.state == verbs::QpState::kRtr || inbox.name == nullptr;
  state = inbox.state.value_or(state);
  if (state == verbs::QpState::kReset) {
    settings = {.types = settings.types};
    far_ends.reset();
    latest.reset();
  }
  settings.access |= inbox.access;
  bool is_primary = true;
  for (const verbs::FirmwarePath& path : inbox.paths) {
    if (path.pkey_index)
      (is_primary ? settings.pkey_index : settings.alternate_pkey_index) = path.pkey_index;
    if (path.has_destination) {
      const host::Port port(device, std::max<unsigned>(path.port, 1));
      (is_primary ? settings.path : settings.alternate_path) =
          path.On(port.IsInfiniBand() ? verbs::Link::kInfiniBand : RoceVersionOf(port, path));
      if (is_primary && inbox.name != nullptr) asked.reset();
    }
    if (is_primary && takes_peer_qp && (path.NamesPeer() || inbox.peer_qp != 0))
      peer_qp = inbox.peer_qp;
    is_primary = false;
  }
  if (inbox.name == nullptr) return;  // an answer has the present numbers
  if (inbox.state == verbs::QpState::kRtr) first.received = inbox.next_receive_psn;
  if (inbox.next_send_psn != 0) first.sent = inbox.next_send_psn;
}

void Qp::SetType(std::optional<uint64_t> known) {
  if (!known) return;
  settings.types = type = policy::TypeOfQp(*known);
  type_is_certain = true;
}

verbs::Link RoceVersionOf(const host::Port& port, const verbs::FirmwarePath& path) {
  return port.IsRoceV1(path.sgid_index.value_or(0)) ? verbs::Link::kRoceV1 : verbs::Link::kRoceV2;
}

}  // namespace rdmashim::broker
