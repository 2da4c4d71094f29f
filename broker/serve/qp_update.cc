#include "broker/serve/qp_update.h"

#include "absl/time/clock.h"
#include "broker/core/fd_limit.h"
#include "broker/stages/path_needs.h"

namespace rdmashim::broker {

QpUpdate::QpUpdate(const DecodedRequest& decoded, bool rights_were_proposed, Session& session,
                   VerbsFile& file, QpTables& tables) {
  if (decoded.error) return;
  const verbs::Request& request = decoded.request;
  const bool modifies = IsModifyQp(request);
  if (!modifies && request.command->destroys != verbs::Resource::kQp) return;
  session.TakeNewQps(tables);
  table_ = file.TableIn(tables);
  if (!table_) {
    error_ = modifies ? errno : 0;
    return;
  }
  handle_ = static_cast<uint32_t>(request.Number(verbs::Role::kHandle).value_or(0));
  same_qp_.emplace(table_->handles(), handle_);
  if (!modifies) return;
  modified_ = table_->Find(handle_).value_or(Qp{.owner = session.owner(), .since = absl::Now()});
  const bool was_live = modified_->IsLive();
  const QpSettings before = modified_->settings;
  modified_->Modify(request, rights_were_proposed);
  // It is the connection of whoever the policy allowed to make it.
  if (modified_->settings != before || (!was_live && modified_->IsLive())) {
    modified_->owner = session.owner();
  }
}

policy::Needs QpUpdate::Needs(const NeedsContext& context, uint32_t types_made) const {
  policy::Needs needs;
  // A connection that is in no table could not be cut.
  if (error_ == EMFILE || error_ == ENFILE) needs.Add(policy::Violation{ENFILE, kOutOfFds});
  needs.Fail(-error_);
  if (context.has_changed && modified_ && modified_->IsLive()) {
    needs.Append(QpNeeds(context, modified_->settings, types_made, table_->device()));
  }
  return needs;
}

void QpUpdate::Commit() {
  if (modified_) {
    table_->Put(handle_, *std::move(modified_), "modified");
  } else if (table_) {
    table_->Erase(handle_);
  }
}

}  // namespace rdmashim::broker
