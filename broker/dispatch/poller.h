// Where a core is spare, a burst of commands that run in the broker needs no trips: a thread of the
// broker polls the slot, and the shim spins for each answer.
//
// Nothing rests on the poller. A shim that is not answered at once makes the call as usual, which
// is then a repeat of the posted one.
#pragma once

#include <functional>

#include "absl/functional/function_ref.h"
#include "broker/session/call.h"

namespace rdmashim::broker {

// Serves one posted command. Returns false if the polling is to end.
using ServePosted = std::function<bool(const protocol::Posted&)>;

// The call has been answered, and was of a kind that the shim may post. If it is part of a burst,
// this may start the sandbox's one poller, which ends with the burst.
void PollIfWorthwhile(const Call& call, absl::FunctionRef<ServePosted()> make_server);

}  // namespace rdmashim::broker
