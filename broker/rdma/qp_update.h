// Keeps a QP's entry in step with a command that the broker runs on it.
#pragma once

#include <memory>
#include <optional>
#include <shared_mutex>
#include <span>

#include "broker/session/session.h"
#include "broker/stages/decode.h"
#include "broker/stages/needs.h"

namespace rdmashim::broker {

// Of the object that a DEVX creation has made.
uint32_t NewDevxHandle(const verbs::Request& request, std::span<std::byte> outputs);

// For any other command it does nothing. While it lives, no other thread changes that QP.
class QpUpdate {
 public:
  QpUpdate(const DecodedRequest& decoded, bool rights_were_proposed, Session& session,
           VerbsFile& file, QpTables& tables);

  [[nodiscard]] bool rights_were_proposed() const { return rights_were_proposed_; }

  // Those that the request does not show. A QP may have been made, or given its path, under an
  // earlier policy; and without this a program could bring one that was cut back to life.
  [[nodiscard]] policy::Needs Needs(const NeedsContext& context, uint32_t types_made) const;

  // These follow if the command succeeds.
  void LockNewHandle(const verbs::Request& request, std::span<std::byte> outputs);
  void Commit(const verbs::Request& request, std::span<std::byte> outputs);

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
};

}  // namespace rdmashim::broker
