// A label tells a confined process's sandbox, and what the process has put on itself.
//
// The kernel shows neither a process's filter nor its Landlock domain, and a broker sees no fork.
// So the label is something that every descendant inherits, and that any process can read: the hard
// limit RLIMIT_LOCKS, which Linux has not enforced since 2.4. The filter traps each change to that
// limit, and so a label outlives the broker.
//
//   01 | a voluntary sandbox's id, 48 bits | 14 bits: all ones in its broker, lower in its job
#pragma once

#include <sys/resource.h>

#include <string>

#include "absl/status/statusor.h"

namespace rdmashim::control {

inline constexpr rlim_t kLowestSandboxLabel = rlim_t{1} << 62;
inline constexpr rlim_t kLabelsOfSandbox = 1 << 14;

absl::StatusOr<rlim_t> LabelOf(pid_t thread);

rlim_t BrokerLabel(const std::string& sandbox);
inline rlim_t JobLabel(const std::string& sandbox) { return BrokerLabel(sandbox) - 1; }

// The id in a label; empty if it is no voluntary sandbox's.
std::string SandboxOf(rlim_t label);
inline bool IsOfJob(rlim_t label) {
  return !SandboxOf(label).empty() && (label + 1) % kLabelsOfSandbox != 0;
}

}  // namespace rdmashim::control
