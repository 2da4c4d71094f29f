// `rdmashim apply`, `cut` and `uncut`, in the broker: plan, confirm, commit, drain, sweep, report.
#pragma once

#include <sys/socket.h>

#include "absl/functional/function_ref.h"
#include "broker/state/sandbox.h"
#include "control/messages.h"

namespace rdmashim::broker {

// `caller` has the right to it. `confirm` is the last step before anything changes, and says
// whether the caller still waits. After an error nothing has changed.
absl::StatusOr<control::Changed> Change(Sandbox& sandbox, const control::ChangeRequest& request,
                                        const ucred& caller, absl::FunctionRef<bool()> confirm);

}  // namespace rdmashim::broker
