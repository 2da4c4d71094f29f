#pragma once

#include "absl/status/status.h"

namespace rdmashim::confine {

// Whether this kernel can hold a sandbox at all. An error names the cause and the remedy.
absl::Status CheckHost();

}  // namespace rdmashim::confine
