#include "agent/leases/followed_sets.h"

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {

void FollowedSets::Follow(const std::string& sandbox, std::set<std::string> selectors,
                          Callback done) {
  for (const std::string& selector : selectors) {
    sets_.try_emplace(
        selector, loop_, api_, paths_.Selected(selector),
        [this, selector](const control::Address& address, const Record* before, const Record* now) {
          Changed(selector, address, before, now);
        },
        [this] { Tidy(); });
  }
  Follower& follower = followers_[sandbox];
  follower.wanted = std::move(selectors);
  follower.done = std::move(done);
  Tidy();
}

void FollowedSets::Forget(const std::string& sandbox) {
  followers_.erase(sandbox);
  Tidy();
}

// Later, as a set may be calling.
void FollowedSets::Tidy() {
  loop_.Post(lifetime_.Guard([this] {
    std::vector<std::string> waiting;
    for (const auto& [sandbox, follower] : followers_) {
      if (follower.done || follower.selectors != follower.wanted) waiting.push_back(sandbox);
    }
    for (const std::string& sandbox : waiting) Switch(sandbox);
    std::erase_if(sets_, [&](const auto& set) {
      return std::ranges::none_of(followers_, [&](const auto& one) {
        return one.second.selectors.contains(set.first) || one.second.wanted.contains(set.first);
      });
    });
  }));
}

void FollowedSets::Switch(const std::string& sandbox) {
  const auto found = followers_.find(sandbox);
  if (found == followers_.end()) return;
  Follower& follower = found->second;
  absl::Status status;
  for (const std::string& selector : follower.wanted) {
    const Reflector& set = sets_.at(selector);
    if (set.state() == Reflector::State::kStarting) return;
    if (set.state() == Reflector::State::kBroken) status = set.failure();
  }
  const Callback done = std::exchange(follower.done, nullptr);
  if (status.ok() && follower.selectors != follower.wanted) {
    const bool is_told = follower.is_told;
    for (const std::string& selector : std::exchange(follower.selectors, follower.wanted)) {
      for (const auto& [address, record] : sets_.at(selector).items()) {
        const Record* const now = Find(sandbox, address);
        if (is_told && record.pod && (now == nullptr || now->pod != record.pod))
          changed_(sandbox, address, std::nullopt);
      }
    }
  }
  if (done) done(status);
}

void FollowedSets::Report(const std::string& sandbox) {
  const auto found = followers_.find(sandbox);
  if (found == followers_.end()) return;
  found->second.is_told = true;
  for (const std::string& selector : std::set(found->second.selectors)) {
    for (const auto& [address, record] : sets_.at(selector).items()) {
      if (record.pod) changed_(sandbox, address, record.pod);
    }
  }
}

void FollowedSets::Changed(const std::string& selector, const control::Address& address,
                           const Record* before, const Record* now) {
  // A new list may show one pod in place of another.
  const bool has_gone = before != nullptr && before->pod &&
                        (now == nullptr || !now->pod || now->pod->sandbox != before->pod->sandbox);
  std::vector<std::string> told;  // a copy, as the listener may forget a sandbox
  for (const auto& [sandbox, follower] : followers_) {
    if (follower.is_told && follower.selectors.contains(selector)) told.push_back(sandbox);
  }
  for (const std::string& sandbox : told) {
    if (has_gone) changed_(sandbox, address, std::nullopt);
    const Record* const holder = now != nullptr ? now : Find(sandbox, address);
    if (holder != nullptr && holder->pod) changed_(sandbox, address, holder->pod);
  }
}

bool FollowedSets::IsCurrent() const {
  return std::ranges::none_of(
      sets_, [](const auto& set) { return set.second.state() == Reflector::State::kBroken; });
}

absl::Status FollowedSets::StateOf(const std::string& sandbox) const {
  const auto found = followers_.find(sandbox);
  if (found == followers_.end()) return absl::UnavailableError("the pod has yet to be read");
  for (const std::string& selector : found->second.wanted) {
    const Reflector& set = sets_.at(selector);
    if (set.state() == Reflector::State::kBroken) return set.failure();
  }
  if (found->second.selectors == found->second.wanted) return absl::OkStatus();
  return absl::UnavailableError("the pod's peers have yet to be listed");
}

bool FollowedSets::Covers(const std::string& sandbox, const Resident& pod) const {
  const auto found = followers_.find(sandbox);
  return found != followers_.end() &&
         (found->second.selectors.contains(InNamespace(pod.identity.space)) ||
          found->second.selectors.contains(InJob(pod.identity.job)));
}

const Record* FollowedSets::Find(const std::string& sandbox,
                                 const control::Address& address) const {
  const auto found = followers_.find(sandbox);
  if (found == followers_.end()) return nullptr;
  for (const std::string& selector : found->second.selectors) {
    const Record* const record = sets_.at(selector).Find(address);
    if (record != nullptr && record->pod) return record;
  }
  return nullptr;
}

std::vector<const Record*> FollowedSets::AllPods() const {
  std::vector<const Record*> all;
  for (const auto& [selector, set] : sets_) {
    for (const auto& [address, record] : set.items()) {
      if (record.pod) all.push_back(&record);
    }
  }
  return all;
}

}  // namespace rdmashim::agent
