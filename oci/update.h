// What rdmashim-runtime does before the real runtime changes a running container's resources.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "base/unique_fd.h"
#include "oci/runtime_line.h"

namespace rdmashim::oci {

// Engines send the device rules of their own spec again, and crun would put them back in force. So
// `line` is made to name `copy`, which lacks them. `folder` is the container's state folder, or
// empty if it is not confined: its rules then stay, unless they would give it a guarded node.
absl::Status PrepareUpdate(RuntimeLine& line, const std::string& folder, UniqueFd& copy);

}  // namespace rdmashim::oci
