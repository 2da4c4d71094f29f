// The SANDBOX argument: an id or a unique start of one, pid:N, job:N or pod:NAMESPACE/NAME.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmashim::cli {

// The ids of the sandboxes that it names, of which there is at least one. A job or a pod that is
// being started again may have two.
absl::StatusOr<std::vector<std::string>> SelectSandboxes(const std::string& selector);

// For one that was selected, and then gave no answer at all.
absl::Status NoSuchSandbox(const std::string& selector);

}  // namespace rdmashim::cli
