// How the shim passes fds to the broker: over a socket that serves one call.
#pragma once

#include "broker/core/call.h"

namespace rdmashim::broker {

// Serves Op::kBorrow.
Result Borrow(const Call& call);

// The socket of the slot's last Op::kBorrow, and the next fd that came over it.
UniqueFd TakeLoanSocket(const Call& call);
UniqueFd ReceiveLoan(const UniqueFd& socket);

}  // namespace rdmashim::broker
