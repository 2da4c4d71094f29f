// How the shim passes fds to the broker: over a socket that serves one call.
#pragma once

#include "broker/session/call.h"

namespace rdmashim::broker {

// Op::kOpenFdSocket.
Result OpenFdSocket(const Call& call);

// The socket of the slot's last Op::kOpenFdSocket, and the next fd that came over it.
UniqueFd TakeFdSocket(const Call& call);
UniqueFd ReceivePassedFd(const UniqueFd& socket);

}  // namespace rdmashim::broker
