// The next generation of some members' policies. All that can fail is done before any of it holds.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "broker/state/member.h"

namespace rdmashim::broker {

// Resources::changing must be held from the first Add to the Commit.
class ChangePlan {
 public:
  struct Step {
    // Whether the enforced lists of addresses or numbers under this key differ. A cut's do not
    // count.
    [[nodiscard]] bool Changes(policy::Key key) const;

    std::shared_ptr<Member> root;  // the member itself, or the one that it is nested in
    std::shared_ptr<Member> member;
    std::shared_ptr<Generation> before;
    std::shared_ptr<Generation> after;
    std::optional<audit::Destination> log{};  // if audit.file changes
  };

  // A cut changes nothing that a program sees in /sys.
  enum class Views : bool { kKept, kRebuilt };
  explicit ChangePlan(Views views) : views_(views) {}

  static bool Bounds(const policy::Layer& layer, policy::Key key) {
    return layer.kind != policy::Layer::Kind::kCut && layer.policy.enforce() &&
           layer.policy.Restricts(key);
  }

  // Adds the launches nested in it too.
  absl::Status Add(const std::shared_ptr<Member>& root, policy::PolicyFiles files);

  // This may make files, so it is not for a dry run.
  absl::Status OpenLogs();
  void Commit();
  // Returns whether the calls that earlier generations judged have all ended, in a few seconds.
  bool AwaitEarlierCalls();

  [[nodiscard]] const std::map<uint64_t, Step>& steps() const { return steps_; }  // by Member::id
  [[nodiscard]] const Step& StepOf(uint64_t member) const { return steps_.at(member); }

 private:
  absl::Status AddStep(const std::shared_ptr<Member>& root, const std::shared_ptr<Member>& member,
                       policy::PolicyFiles files);

  const Views views_;
  std::map<uint64_t, Step> steps_;
};

}  // namespace rdmashim::broker
