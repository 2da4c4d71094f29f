// What rdmashim-runtime does before the real runtime makes a container.
#pragma once

#include "absl/status/statusor.h"
#include "oci/runtime_line.h"

namespace rdmashim::oci {

// Returns false, and changes nothing, if the container is none of ours. Otherwise starts its
// broker, puts this process under its filter, and points `line` at an edited copy of the bundle.
absl::StatusOr<bool> PrepareContainer(RuntimeLine& line);

}  // namespace rdmashim::oci
