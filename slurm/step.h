// Shuts a step's cgroup off from the nodes. slurmstepd does this itself, with only libc, as each
// step waits for it.
#pragma once

#include <cstdint>

#include "protocol/handshake.h"
#include "verbs/text.h"

namespace rdmashim::slurm {

// Sets `confinement` to what the step's processes are to have, or returns false and says why not.
[[nodiscard]] bool GuardStep(uint32_t job, const char* policy, protocol::Confinement& confinement,
                             verbs::Text& error);

}  // namespace rdmashim::slurm
