// All the state of one broker. member.h has the picture, and base/mutex.h the order of the locks.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "broker/rdma/objects/reach.h"
#include "broker/state/member.h"

namespace rdmashim::broker {

// Thread-safe. It must last until the broker exits.
class Sandbox {
 public:
  // `owner` has the fields that say whose it is, such as job and user. The engine gave them.
  Sandbox(std::string id, Config base, std::optional<audit::Destination> log, const Json& owner,
          Member::Origin origin, Peers::Setup peers);

  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] const Deployment& deployment() const { return base_->start->scope.deployment; }
  [[nodiscard]] Resources& resources() { return resources_; }
  // The member that has the sandbox's own layers, from which each later one's begin. It never ends.
  // In a pod it is the pause container, and under Slurm it has no process.
  [[nodiscard]] const std::shared_ptr<Member>& base() const { return base_; }
  [[nodiscard]] policy::PolicyFiles policy() const { return base_->Current()->config.files; }

  // Only the first call counts.
  void NoteProcess(pid_t process);
  [[nodiscard]] pid_t first_process() const { return first_process_; }

  // If the policy has changed since `config` was made, the member is brought up to date. It lasts
  // while it is held, which its listeners and all that its processes have made do.
  absl::StatusOr<std::shared_ptr<Member>> Add(Config config, std::optional<audit::Destination> log,
                                              const Json& owner, Member::Origin origin);
  // Null if there is none.
  std::shared_ptr<Member> Find(const std::string& key);
  // The base first. It forgets those that have ended.
  std::vector<std::shared_ptr<Member>> Members();

  // Those of its contexts, wherever in the sandbox they are held.
  std::unique_ptr<ContextFiles> FindContextFiles();

  // Auditor::AddSummaryTo, over all the members that it has had.
  Json Summary();
  // The latest changes of policy.
  void NoteChange(Json change);
  std::deque<Json> Changes();

  // Writes the `summary` record to each log that its members have.
  void Summarize(audit::Auditor::Stage stage);
  // Leaves nothing behind that the broker's exit would lose.
  void Finish();

 private:
  std::shared_ptr<Member> Make(Config config, std::optional<audit::Destination> log,
                               const Json& owner, Member::Origin origin,
                               std::shared_ptr<audit::Auditor> base);

  const std::string id_;
  Resources resources_;
  const std::shared_ptr<Member> base_;
  std::atomic<pid_t> first_process_ = 0;

  Mutex<LockRank::kSandbox> mutex_;
  std::vector<std::shared_ptr<Member>> members_ ABSL_GUARDED_BY(mutex_) = {base_};
  std::deque<Json> changes_ ABSL_GUARDED_BY(mutex_);
  Json ended_ ABSL_GUARDED_BY(mutex_) = audit::Auditor::EmptySummary();
};

}  // namespace rdmashim::broker
