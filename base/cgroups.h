// Finding a process's cgroup, and making a call from inside it.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/result.h"

namespace rdmashim {

inline constexpr const char* kCgroupMount = "/sys/fs/cgroup";

// The folder of the cgroup in which this controller governs the process, under cgroup v1 or v2.
std::string CgroupOf(pid_t process, const std::string& controller);

// The processes in a cgroup and in those below it.
std::vector<pid_t> ProcessesIn(const std::string& folder);

// Makes the cgroup if it is not there, and moves the process into it.
absl::Status MoveToCgroup(pid_t process, const std::string& folder);

// The thread's cgroup in every hierarchy, as /proc lists them. Empty if that cannot be read.
std::string CgroupsOf(pid_t thread);

// Moves a child, which is still in this process's cgroups, into those that CgroupsOf has listed.
absl::Status MoveChildToCgroups(pid_t child, const std::string& cgroups);

// Runs `work` in a short-lived process that shares this one's memory and fds, and has joined the
// cgroup whose cgroup.procs is open as `members`. A thread alone cannot be in another cgroup.
// `work` may only make system calls, while this thread waits.
Result RunInCgroup(int members, absl::FunctionRef<Result()> work);

}  // namespace rdmashim
