// The pods' addresses that this node's sandboxes may name. A set is a job's or a namespace's, and
// has one watch however many sandboxes follow it.
#pragma once

#include <set>

#include "agent/leases/record.h"
#include "agent/leases/reflector.h"

namespace rdmashim::agent {

class FollowedSets {
 public:
  using Callback = std::function<void(const absl::Status&)>;
  using OnChange = std::function<void(const std::string& sandbox, const control::Address& address,
                                      const std::optional<Resident>& pod)>;

  FollowedSets(Loop& loop, AsyncApi& api, LeasePaths paths, OnChange changed)
      : loop_(loop), api_(api), paths_(std::move(paths)), changed_(std::move(changed)) {}

  // The sandbox keeps its earlier sets until all of these are current. `done` is then called, or as
  // soon as one is broken, unless a later call has come.
  void Follow(const std::string& sandbox, std::set<std::string> selectors, Callback done);
  void Forget(const std::string& sandbox);
  // Reports all that the sandbox's sets have, and from now on each change.
  void Report(const std::string& sandbox);

  [[nodiscard]] bool IsCurrent() const;
  // OK if the sandbox has the sets that it wants, and they are current.
  [[nodiscard]] absl::Status StateOf(const std::string& sandbox) const;
  // Whether that pod's addresses belong in the sandbox's sets.
  [[nodiscard]] bool Covers(const std::string& sandbox, const Resident& pod) const;
  [[nodiscard]] const Record* Find(const std::string& sandbox,
                                   const control::Address& address) const;
  [[nodiscard]] std::vector<const Record*> AllPods() const;

 private:
  struct Follower {
    std::set<std::string> selectors{};
    std::set<std::string> wanted{};
    Callback done{};
    bool is_told = false;
  };

  void Changed(const std::string& selector, const control::Address& address, const Record* before,
               const Record* now);
  void Switch(const std::string& sandbox);
  void Tidy();

  Loop& loop_;
  AsyncApi& api_;
  const LeasePaths paths_;
  const OnChange changed_;
  std::map<std::string, Follower> followers_;
  std::map<std::string, Mirror<Record>> sets_;  // by their selectors
  Lifetime lifetime_;
};

}  // namespace rdmashim::agent
