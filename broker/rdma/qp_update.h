// Keeps a QP's entry in step with a command that the broker runs on it.
#pragma once

#include <memory>
#include <optional>
#include <shared_mutex>
#include <span>

#include "broker/rdma/far_ends.h"
#include "broker/session/session.h"
#include "broker/stages/decode.h"
#include "broker/stages/needs.h"

namespace rdmashim::broker {

// The handle of the object that a DEVX creation has made.
uint32_t NewDevxHandle(const verbs::Request& request, std::span<std::byte> outputs);

// Locks the QP that a command acts on, for as long as it lives. It does nothing for other commands.
class QpUpdate {
 public:
  QpUpdate(const DecodedRequest& decoded, bool rights_were_proposed, Session& session,
           VerbsFile& file, QpTables& tables);

  [[nodiscard]] bool rights_were_proposed() const { return rights_were_proposed_; }

  void NoteAsked(const std::optional<control::PathValues>& asked) {
    if (modified_ && asked) modified_->asked = asked;
  }

  // Finds and holds the far ends, if the command points a live QP anywhere new. It comes before the
  // needs of the request's paths, which go by `far_ends`.
  [[nodiscard]] policy::Needs Connect(const NeedsContext& context, FarEndsUse use);
  [[nodiscard]] std::shared_ptr<const FarEnds> far_ends() const {
    return modified_ ? modified_->far_ends : nullptr;
  }
  // Completes the needs of the request's paths. A command can give a QP a new far end without
  // naming its path, and none may run without its holds.
  void CheckFarEnds(const NeedsContext& context, policy::Needs& needs) const;

  // The QP's needs that the request does not show. The QP may have been made, or given its path,
  // under an earlier policy, and a program must not be able to revive one that was cut.
  [[nodiscard]] policy::Needs Needs(const NeedsContext& context, uint32_t types_made) const;

  // Call this just before the command runs.
  void TakeLastLook(const Uverbs& file) const;
  // Call these two, in this order, if the command succeeds.
  void LockNewHandle(const verbs::Request& request, std::span<std::byte> outputs);
  void Commit(const verbs::Request& request, std::span<std::byte> outputs, pid_t thread);

 private:
  void Prepare(const verbs::Request& request, const std::optional<verbs::Inbox>& inbox,
               const Uverbs& file);

  const bool rights_were_proposed_;
  std::shared_ptr<const Owner> owner_;
  std::shared_ptr<QpTable> table_;
  int error_ = 0;  // why a modify_qp has no table
  uint32_t handle_ = 0;
  std::shared_lock<SharedMutex<LockRank::kDevxCreations>> creating_;
  std::unique_lock<SharedMutex<LockRank::kDevxCreations>> destroying_;
  std::optional<KeyedLock<LockRank::kQpHandle>> same_qp_;
  std::optional<Qp> modified_;
  std::optional<uint32_t> vouched_number_;
  bool was_live_ = false;
  bool has_new_far_ends_ = false;
  bool lacks_hold_ = false;
  std::vector<Holds::Hold> uses_;
};

}  // namespace rdmashim::broker
