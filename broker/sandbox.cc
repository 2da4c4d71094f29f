#include "broker/sandbox.h"

namespace rdmashim::broker {

Sandbox::Sandbox(std::string id, Config first, std::optional<audit::Destination> log,
                 const Json& owner)
    : id_(std::move(id)), common_(first), first_(Add(std::move(first), std::move(log), owner)) {}

std::shared_ptr<Member> Sandbox::Add(Config config, std::optional<audit::Destination> log,
                                     const Json& owner) {
  const auto auditor = std::make_shared<audit::Auditor>(
      id_, config.policy_hash, std::move(log), config.layers().settings().audit_all(), owner);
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

void Sandbox::Finish() {
  first_->config.spare_folders.Remove();
  std::unique_lock lock(mutex_);
  const auto auditors = auditors_;
  lock.unlock();
  for (const auto& auditor : auditors) auditor->Flush();
}

}  // namespace rdmashim::broker
