// `rdmashim apply` and `rdmashim cut`.
#pragma once

#include <optional>
#include <string>

#include "cli/reports.h"
#include "control/control_socket.h"

namespace rdmashim::cli {

// Without a selector, it is for every sandbox. `file` is the job's new policy, or empty. Returns 0
// if all of it took effect, 1 if it names something that did not, and 125 if nothing changed.
int Change(const std::optional<std::string>& selector, const std::string& file,
           control::ControlRequest request, Output output);

}  // namespace rdmashim::cli
