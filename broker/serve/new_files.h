// Opening an ordinary file that Landlock has no rule for, as it appeared after the sandbox began.
#pragma once

#include <optional>

#include "broker/core/call.h"
#include "sandbox/landlock.h"

namespace rdmashim::broker {

// Op::kOpenFile.
void OpenFile(const Call& call, const std::optional<sandbox::LandlockRuleset>& landlock);

}  // namespace rdmashim::broker
