// The Landlock rulesets that a sandbox's programs put on themselves. The broker opens files for a
// process, and must not open what that process has forbidden itself.
//
// The kernel does not show a process's Landlock domain, and the broker sees no fork. So it labels
// a process that enters a domain with something that every descendant inherits: the hard limit
// RLIMIT_LOCKS, which Linux has not enforced since 2.4. The filter traps each change to that limit,
// and a labelled process may make none.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <map>
#include <mutex>
#include <optional>
#include <set>

namespace rdmashim::broker {

// Thread-safe.
class OwnRulesets {
 public:
  // The nodes that a domain can open. It can open no file that lacks a rule of the sandbox's.
  using Nodes = std::set<dev_t>;

  // Nothing if the thread's process has no ruleset of its own.
  std::optional<Nodes> Of(pid_t thread);

  // The thread is about to add a ruleset that allows these.
  void Add(pid_t thread, Nodes allowed);

 private:
  std::optional<Nodes> Find(std::optional<rlim_t> label) const;  // needs the mutex

  std::mutex mutex_;
  std::map<rlim_t, Nodes> labels_;
  std::optional<Nodes> everyone_;  // once a process could not be labelled
};

}  // namespace rdmashim::broker
