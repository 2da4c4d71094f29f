// Puts the shim in a container's /etc/ld.so.preload. Unlike LD_PRELOAD, the loader obeys that for
// setuid programs and those with file capabilities, and whatever the environment is.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "oci/spec.h"

namespace rdmashim::oci {

// The file is made in the state `folder`, and keeps the image's own lines. If the container's /etc
// can take no such mount, LD_PRELOAD must do alone.
absl::Status AddPreloadFile(const std::string& folder, OciSpec& spec);

}  // namespace rdmashim::oci
