// The node's guard: the device program that keeps users from the nodes, in a job and outside, and
// the watcher that rebuilds it when a driver or an account comes or goes.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "confine/device_program.h"
#include "slurm/exempt_users.h"

namespace rdmashim::slurm {

// Sets the guard or updates it, and starts the watcher if that is not running. It forks, so the
// caller must have one thread.
absl::StatusOr<confine::JobCgroups> SetGuard(const ExemptUsers& exempt);

bool WatcherRuns();

// Kills the cgroup's processes and removes it. Returns whether it is gone.
bool RemoveCgroup(const std::string& folder);

// `rdmashim guard`. Returns the exit status.
int Guard(bool lift);

}  // namespace rdmashim::slurm
