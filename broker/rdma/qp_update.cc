#include "broker/rdma/qp_update.h"

#include "absl/time/clock.h"
#include "broker/notify/fd_limit.h"
#include "broker/rdma/path_needs.h"
#include "verbs/layout.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {

uint32_t NewDevxHandle(const verbs::Request& request, std::span<std::byte> outputs) {
  return verbs::Load<uint32_t>(verbs::OutputOf(request, outputs, verbs::vendor::V(0)));
}

QpUpdate::QpUpdate(const DecodedRequest& decoded, bool rights_were_proposed, Session& session,
                   VerbsFile& file, QpTables& tables)
    : rights_were_proposed_(rights_were_proposed) {
  if (decoded.error) return;
  const verbs::Request& request = decoded.request;
  const std::optional<verbs::Inbox> inbox = verbs::Inbox::Of(request);
  const bool creates = request.Is(verbs::vendor::kDevxCreate);
  const bool modifies = IsModifyQp(request) || (!creates && inbox && inbox->state);
  const bool destroys_devx = request.Is(verbs::vendor::kDevxDestroy);
  if (!creates && !modifies && !destroys_devx && request.command->destroys != verbs::Resource::kQp)
    return;
  session.TakeNewQps(tables);
  owner_ = session.owner();
  table_ = file.TableIn(tables);
  if (!table_) {
    error_ = request.command->is_destroy ? 0 : errno;
    return;
  }
  if (creates) {
    creating_ = std::shared_lock(table_->devx_creations());
    return;
  }
  handle_ = static_cast<uint32_t>(request.Number(verbs::Role::kHandle).value_or(0));
  same_qp_.emplace(table_->handles(), handle_);
  if (destroys_devx && !table_->IsKnownDevx(handle_)) {
    same_qp_.reset();  // a creation may be waiting for it
    destroying_ = std::unique_lock(table_->devx_creations());
    same_qp_.emplace(table_->handles(), handle_);
  }
  if (modifies) Prepare(request, inbox, file.uverbs());
}

void QpUpdate::Prepare(const verbs::Request& request, const std::optional<verbs::Inbox>& inbox,
                       const Uverbs& file) {
  modified_ = table_->Find(handle_);
  if (!modified_) modified_ = Qp{.owner = owner_, .since = absl::Now()};
  // A QP that was taken for a probe has not been learnt yet.
  if (!std::exchange(modified_->unused, false) && modified_->state == verbs::QpState::kReset &&
      modified_->type != 0) {
    owner_->auditor->Learn(std::to_array<policy::Need>(
        {{.key = policy::Key::kQpTypes, .value = modified_->type},
         {.key = policy::Key::kDevices, .device = table_->device().name}}));
  }
  was_live_ = modified_->IsLive();
  const QpSettings before = modified_->settings;
  const std::optional<uint32_t> earlier_peer_qp = modified_->peer_qp;
  vouched_number_ = modified_->firmware_number;
  if (inbox) {
    // Nothing checks that the command suits a verbs QP's type, so it does not show that type.
    verbs::Inbox found;
    if (!modified_->type_is_certain && file.QueryFirmwareQp(handle_, inbox->qp_number, found) == 0)
      modified_->SetType(found.qp_type);
    modified_->Modify(*inbox, table_->device());
    modified_->firmware_number = inbox->qp_number;  // the kernel checks it against the handle
  } else {
    modified_->Modify(request, rights_were_proposed_);
  }
  // The connection belongs to the process whose policy allowed it.
  if (modified_->settings != before || (!was_live_ && modified_->IsLive()))
    modified_->owner = owner_;
  const QpSettings& after = modified_->settings;
  if (modified_->IsLive() &&
      (!was_live_ || after.path != before.path || after.alternate_path != before.alternate_path ||
       modified_->peer_qp != earlier_peer_qp))
    modified_->far_ends.reset();
}

policy::Needs QpUpdate::Connect(const NeedsContext& context, FarEndsUse use) {
  if (!modified_ || modified_->far_ends || !NeedsFarEnds(context, *modified_)) return {};
  FoundFarEnds found = FindFarEnds(context, *modified_, table_->device(), vouched_number_, use,
                                   {table_.get(), handle_, modified_->ticket.get()});
  const auto is_of_ticket = [&](const FarEnd& far) {
    return far.aim.HasAddressesOf(modified_->ticket->aim);
  };
  if (modified_->ticket && std::ranges::none_of(*found.far_ends, is_of_ticket))
    modified_->ticket.reset();
  modified_->far_ends = std::move(found.far_ends);
  uses_ = std::move(found.uses);
  has_new_far_ends_ = true;
  lacks_hold_ = found.lacks_hold;
  return std::move(found.needs);
}

void QpUpdate::CheckFarEnds(const NeedsContext& context, policy::Needs& needs) const {
  const auto is_listed = [&](const FarEnd& far) {
    return std::ranges::any_of(needs.list(), [&](const policy::Need& need) {
      return need.key == policy::Key::kPeers &&
             (far.aim.peer.lid == 0 ? need.address == far.aim.peer.gid
                                    : !need.address && need.value == far.path.dlid);
    });
  };
  if (has_new_far_ends_ && !std::ranges::all_of(*modified_->far_ends, is_listed))
    needs.Append(FarEndNeeds(context, *modified_));
  if (lacks_hold_ && context.Passes(needs)) {
    needs.Add(policy::Violation{
        EAGAIN, "an address or its owner changed while the connect was judged; try again"});
  }
}

policy::Needs QpUpdate::Needs(const NeedsContext& context, uint32_t types_made) const {
  policy::Needs needs;
  // A connection that is in no table could not be cut.
  if (error_ == EMFILE || error_ == ENFILE) needs.Add(policy::Violation{ENFILE, kOutOfFds});
  needs.Fail(-error_);
  if (context.has_changed && modified_ && modified_->IsLive()) {
    needs.Append(QpNeeds(context, *modified_, types_made, table_->device()));
  }
  return needs;
}

void QpUpdate::TakeLastLook(const Uverbs& file) const {
  if (!same_qp_) return;
  if (!modified_ || (was_live_ && !modified_->IsLive())) table_->TakeLastLook(file, handle_);
  if (!modified_) table_->SaveCounters(handle_);
}

// The destroy of the handle's last object may not have been noted yet.
void QpUpdate::LockNewHandle(const verbs::Request& request, std::span<std::byte> outputs) {
  if (!creating_) return;
  handle_ = NewDevxHandle(request, outputs);
  same_qp_.emplace(table_->handles(), handle_);
}

void QpUpdate::Commit(const verbs::Request& request, std::span<std::byte> outputs, pid_t thread) {
  if (modified_) {
    modified_->thread = thread;
    return table_->Put(handle_, *std::move(modified_));
  }
  if (!table_) return;
  if (!creating_) {
    if (const std::optional<Qp> qp = table_->Find(handle_); qp && qp->unused)
      WithdrawFromLearning(*qp->owner, qp->type, table_->device());
    table_->SetKnownDevx(handle_, false);
    return table_->Erase(handle_);
  }
  table_->SetKnownDevx(handle_, true);
  const verbs::Inbox inbox = *verbs::Inbox::Of(request);
  if (!inbox.state) return;  // no QP
  // Another thread may have guessed the handle, and have connected the QP already.
  Qp qp = table_->Find(handle_).value_or(Qp{.owner = owner_, .since = absl::Now()});
  qp.SetType(inbox.qp_type);
  qp.unused = !qp.firmware_number;
  if (!qp.firmware_number)
    qp.firmware_number =
        verbs::CreatedQpNumber(verbs::OutputOf(request, outputs, verbs::vendor::V(2)));
  table_->Put(handle_, std::move(qp));
}

}  // namespace rdmashim::broker
