// What a sandbox's programs put on themselves: Landlock rulesets, and policies of their own. The
// broker opens files for a process, and must not open what that process has forbidden itself.
//
// The kernel does not show a process's Landlock domain, and the broker sees no fork. So it labels
// such a process with something that every descendant inherits: the hard limit RLIMIT_LOCKS, which
// Linux has not enforced since 2.4. The filter traps each change to that limit, and a labelled
// process may make none.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>

namespace rdmashim::broker {

// Thread-safe.
class OwnLimits {
 public:
  // The nodes that a domain can open. It can open no file that lacks a rule of the sandbox's.
  using Nodes = std::set<dev_t>;

  struct Label {
    bool operator==(const Label&) const = default;

    std::optional<Nodes> nodes{};  // none if the process has no ruleset of its own
    uint64_t policy = 0;           // the id of a nested Member; 0 if it has none of its own
  };
  static constexpr uint64_t kUnknownPolicy = UINT64_MAX;

  // For a thread that has gone, one that allows nothing.
  Label Of(pid_t thread);

  // The thread is about to add a ruleset that allows these.
  void AddRuleset(pid_t thread, Nodes allowed);
  // Returns whether the process could be labelled.
  bool SetPolicy(pid_t thread, uint64_t policy);

 private:
  // These need the mutex.
  [[nodiscard]] Label Find(std::optional<rlim_t> limit) const;
  bool Write(pid_t thread, std::optional<rlim_t> current, const Label& label);

  std::mutex mutex_;
  std::map<rlim_t, Label> labels_;
  std::optional<Nodes> everyone_;  // once a process with a ruleset could not be labelled
};

}  // namespace rdmashim::broker
