// An engine's folder in /run/rdmashim, for one container or one Slurm job. Whoever makes it and the
// broker that serves it each hold a shared lock on it, so one that is unlocked is left over.
#pragma once

#include <sys/types.h>

#include <string>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmashim::control {

inline constexpr const char* kStateRoot = "/run/rdmashim";

// In a container's: the socket at which the broker awaits the hook.
inline constexpr const char* kHookSocketName = "/hook";

// The edited copy of the process file of the `exec` that this process started.
std::string ExecFile(const std::string& folder, pid_t runtime);

absl::StatusOr<UniqueFd> LockFolder(const std::string& folder);

// Returns whether all have let go of the folder within that time.
bool AwaitUnlocked(const std::string& folder, int seconds);

void RemoveFolder(const std::string& folder);

}  // namespace rdmashim::control
