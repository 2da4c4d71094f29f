#include "broker/connections/qp.h"

#include "host/port.h"
#include "policy/rules.h"

namespace rdmashim::broker {

bool IsModifyQp(const verbs::Request& request) {
  return request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_MODIFY_QP)) ||
         request.Is(
             verbs::LegacyKey(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP));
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
    // To be used again, it would have to be given again.
    settings.alternate_path.reset();
    settings.alternate_pkey_index.reset();
    latest.reset();
  }
  if (has(verbs::kQpAccessFlags))
    settings.access = rights_were_proposed ? 0 : command.qp_access_flags;
  if (has(verbs::kQpPkeyIndex)) settings.pkey_index = command.pkey_index;
  if (has(verbs::kQpAv)) settings.path = path(command.dest);
  if (has(verbs::kQpAltPath)) {
    settings.alternate_path = path(command.alt_dest);
    settings.alternate_pkey_index = command.alt_pkey_index;
  }
  if (has(verbs::kQpDestQpn)) {
    if (!type_is_certain)
      settings.types = (has(verbs::kQpMinRnrTimer) ? policy::kRc : policy::kUc) | policy::kXrc;
    peer_qp = command.dest_qp_num;
  }
  if (has(verbs::kQpSqPsn)) first.sent = command.sq_psn & verbs::kPsnMask;
  if (has(verbs::kQpRqPsn)) first.received = command.rq_psn & verbs::kPsnMask;
}

void Qp::Modify(const verbs::Inbox& inbox, const host::RdmaDevice& device) {
  state = inbox.state.value_or(state);
  if (state == verbs::QpState::kReset) {
    settings = {.types = settings.types};
    latest.reset();
  }
  settings.access |= inbox.access;
  bool is_primary = true;
  for (const verbs::FirmwarePath& path : inbox.paths) {
    if (path.pkey_index)
      (is_primary ? settings.pkey_index : settings.alternate_pkey_index) = path.pkey_index;
    if (path.has_destination) {
      (is_primary ? settings.path : settings.alternate_path) =
          path.On(host::Port(device, std::max<unsigned>(path.port, 1)).IsInfiniBand());
    }
    if (is_primary && path.NamesPeer()) {
      if (!type_is_certain) settings.types = policy::kRc | policy::kUc | policy::kXrc;
      peer_qp = inbox.peer_qp;
    }
    is_primary = false;
  }
  if (inbox.qp_type) {
    type = policy::TypeOfQp(*inbox.qp_type);
    settings.types = type;
    type_is_certain = true;
  } else if (inbox.state == verbs::QpState::kRtr) {
    first.received = inbox.next_receive_psn;
  } else if (inbox.next_send_psn != 0) {
    first.sent = inbox.next_send_psn;
  }
}

}  // namespace rdmashim::broker
