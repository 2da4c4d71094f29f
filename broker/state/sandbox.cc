#include "broker/state/sandbox.h"

#include "broker/state/change_plan.h"

namespace rdmashim::broker {

Sandbox::Sandbox(std::string id, Config first, std::optional<audit::Destination> log,
                 const Json& owner)
    : id_(std::move(id)), common_(first), first_(Make(std::move(first), std::move(log), owner)) {}

Json Sandbox::Owner() const {
  Json owner = first_->auditor->owner();
  owner.erase("container");
  return owner;
}

void Sandbox::NoteProcess(pid_t process, const std::string& cgroup) {
  const std::lock_guard lock(mutex_);
  if (first_process_.first == 0) first_process_ = {process, cgroup};
}

std::pair<pid_t, std::string> Sandbox::FirstProcess() {
  const std::lock_guard lock(mutex_);
  return first_process_;
}

absl::StatusOr<std::shared_ptr<Member>> Sandbox::Add(Config config,
                                                     std::optional<audit::Destination> log,
                                                     const Json& owner) {
  const std::lock_guard lock(common_.changing);
  std::shared_ptr<Member> member = Make(std::move(config), std::move(log), owner);
  const policy::PolicyFiles now = policy();
  if (member->start->files.generation == now.generation) return member;
  absl::StatusOr<policy::PolicyFiles> files =
      policy::WithNamedPolicies(now, member->start->files.names);
  ChangePlan plan;
  absl::Status status = files.ok() ? plan.Add(member, *std::move(files)) : files.status();
  if (status.ok()) status = plan.OpenLogs();
  if (!status.ok()) return status;
  plan.Commit();
  return member;
}

std::shared_ptr<Member> Sandbox::Make(Config config, std::optional<audit::Destination> log,
                                      const Json& owner) {
  const auto auditor = std::make_shared<audit::Auditor>(id_, config.files.hash, std::move(log),
                                                        config.layers().settings(), owner);
  // Counters must not fall when a member goes.
  const auto end = [this](Member* member) {
    const std::unique_ptr<Member> owned(member);
    member->Finish();
    const std::lock_guard lock(mutex_);
    member->auditor->AddSummaryTo(ended_);
    std::erase(auditors_, member->auditor);
    std::erase_if(members_, [](const auto& one) { return one.expired(); });
  };
  std::shared_ptr<Member> member(new Member(common_, std::move(config), auditor), end);
  const std::lock_guard lock(mutex_);
  auditors_.push_back(auditor);
  members_.push_back(member);
  return member;
}

std::vector<std::shared_ptr<Member>> Sandbox::Members() {
  std::vector<std::shared_ptr<Member>> members;
  const std::lock_guard lock(mutex_);
  for (const std::weak_ptr<Member>& weak : members_) {
    if (std::shared_ptr<Member> member = weak.lock()) members.push_back(std::move(member));
  }
  return members;
}

Json Sandbox::Summary() {
  const std::lock_guard lock(mutex_);
  Json summary = ended_;
  for (const auto& auditor : auditors_) auditor->AddSummaryTo(summary);
  return summary;
}

void Sandbox::NoteChange(Json change) {
  constexpr size_t kMostKept = 10;
  const std::lock_guard lock(mutex_);
  if (changes_.size() == kMostKept) changes_.erase(0);
  changes_.push_back(std::move(change));
}

Json Sandbox::Changes() {
  const std::lock_guard lock(mutex_);
  return changes_;
}

void Sandbox::Finish() {
  common_.AwaitAnswers();
  common_.RecordEnds(true);
  first_->start->spare_folders.Remove();
  std::unique_lock lock(mutex_);
  const auto auditors = auditors_;
  lock.unlock();
  for (const auto& auditor : auditors) auditor->Flush();
}

}  // namespace rdmashim::broker
