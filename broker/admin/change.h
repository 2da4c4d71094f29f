// `rdmashim apply` and `rdmashim cut`, in the broker.
#pragma once

#include "absl/functional/function_ref.h"
#include "broker/state/sandbox.h"
#include "control/control_socket.h"

namespace rdmashim::broker {

// `caller` has the right to it. `confirm` is the last step before anything changes, and says
// whether the caller still waits. After an error nothing has changed.
absl::StatusOr<Json> Change(Sandbox& sandbox, const control::ControlRequest& request,
                            const ucred& caller, absl::FunctionRef<bool()> confirm);

}  // namespace rdmashim::broker
