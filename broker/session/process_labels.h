// What a sandbox's programs put on themselves: Landlock rulesets, and policies of their own. The
// broker opens files for a process, and must not open what that process has forbidden itself. So it
// gives such a process a label (control/label.h), and keeps here what each label stands for.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "base/mutex.h"
#include "control/label.h"

namespace rdmashim::broker {

// Thread-safe.
class ProcessLabels {
 public:
  // The nodes that a domain can open. It can open no file that lacks a rule of the sandbox's.
  using Nodes = std::set<dev_t>;

  struct Label {
    bool operator==(const Label&) const = default;

    std::optional<Nodes> nodes{};  // none if the process has no ruleset of its own
    uint64_t launch = 0;           // the id of a nested launch's Member; 0 if it is in none
  };
  static constexpr uint64_t kEndedLaunch = UINT64_MAX;

  // For a thread that has gone, one that allows nothing.
  Label Of(pid_t thread);

  // It rises after each change of what Of says of any thread.
  [[nodiscard]] uint64_t changes() const { return changes_; }

  // The thread is about to add a ruleset that allows these.
  void AddRuleset(pid_t thread, Nodes allowed);
  // Returns whether the process could be labelled.
  bool SetLaunch(pid_t thread, uint64_t launch);
  // A process that still has one of the launch's labels is then refused everything.
  void Retire(uint64_t launch);

 private:
  static constexpr rlim_t kHighest = control::kLowestSandboxLabel - 1;

  [[nodiscard]] Label Find(const absl::StatusOr<rlim_t>& limit) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Write(pid_t thread, rlim_t current, const Label& label)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether it has been given out in turn, and so is never given out again.
  [[nodiscard]] bool IsSpent(rlim_t limit) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return next_ < limit && limit <= kHighest;
  }

  std::atomic<bool> any_ = false;
  std::atomic<uint64_t> changes_ = 0;
  Mutex<LockRank::kLabels> mutex_;
  std::map<rlim_t, Label> labels_ ABSL_GUARDED_BY(mutex_);
  rlim_t next_ ABSL_GUARDED_BY(mutex_) = kHighest;
  // Once a process with a ruleset could not be labelled.
  std::optional<Nodes> everyone_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
