// All the state of one broker.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "broker/state/member.h"

namespace rdmashim::broker {

// Thread-safe. It must last until the broker exits.
class Sandbox {
 public:
  // `owner` has the fields that say whose it is, such as job and user. The engine gave them.
  Sandbox(std::string id, Config first, std::optional<audit::Destination> log,
          const Json& owner = Json::object());

  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] Common& common() { return common_; }
  // Its layers and its owner are the sandbox's.
  [[nodiscard]] const std::shared_ptr<Member>& first() const { return first_; }

  // Without `container`, which may differ between its members.
  [[nodiscard]] Json Owner() const;
  // Its layers as they are now, from which a later member's begin.
  [[nodiscard]] policy::PolicyFiles policy() const { return first_->Current()->config.files; }

  // Of these only the first call counts. An imposed sandbox has all the processes in a cgroup.
  void NoteProcess(pid_t process, const std::string& cgroup = "");
  // 0 and empty until a process has begun.
  std::pair<pid_t, std::string> FirstProcess();

  // The member lasts as long as it is held. If the policy has changed since `config` was made, it
  // is brought up to date.
  absl::StatusOr<std::shared_ptr<Member>> Add(Config config, std::optional<audit::Destination> log,
                                              const Json& owner);
  std::vector<std::shared_ptr<Member>> Members();

  // Auditor::AddSummaryTo, over all the members that it has had.
  Json Summary();
  // The latest changes of policy.
  void NoteChange(Json change);
  Json Changes();

  // Member::Finish, for each.
  void Finish();

 private:
  std::shared_ptr<Member> Make(Config config, std::optional<audit::Destination> log,
                               const Json& owner);

  const std::string id_;
  Common common_;

  std::mutex mutex_;
  std::pair<pid_t, std::string> first_process_;
  Json changes_ = Json::array();
  std::vector<std::weak_ptr<Member>> members_;
  std::vector<std::shared_ptr<audit::Auditor>> auditors_;  // until their summaries are in `ended_`
  Json ended_ = audit::Auditor::EmptySummary();

  const std::shared_ptr<Member> first_;
};

}  // namespace rdmashim::broker
