#include "broker/connections/qp.h"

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
    settings.types = (has(verbs::kQpMinRnrTimer) ? policy::kRc : policy::kUc) | policy::kXrc;
    peer_qp = command.dest_qp_num;
  }
  if (has(verbs::kQpSqPsn)) first.sent = command.sq_psn & verbs::kPsnMask;
  if (has(verbs::kQpRqPsn)) first.received = command.rq_psn & verbs::kPsnMask;
}

}  // namespace rdmashim::broker
