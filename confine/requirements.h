#pragma once

#include "absl/status/status.h"

namespace rdmashim::confine {

// Whether this host can hold a sandbox at all. An error names the cause and the remedy.
absl::Status CheckHost();

}  // namespace rdmashim::confine
