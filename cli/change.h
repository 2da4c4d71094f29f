// `rdmashim apply`, `cut` and `uncut`.
#pragma once

#include <optional>
#include <string>

#include "cli/reports.h"
#include "control/messages.h"

namespace rdmashim::cli {

// Without a selector, it is for every sandbox. `file` is the job's new policy, or empty. Returns 0
// if all of it took effect, 125 if nothing changed, and otherwise 1.
int Change(const Asker& ask, const std::optional<std::string>& selector, const std::string& file,
           control::ChangeRequest request, Output output);

}  // namespace rdmashim::cli
