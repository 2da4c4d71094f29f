// rdma_cm commands, which all run in the broker.
#pragma once

#include "broker/core/call.h"

namespace rdmashim::broker {

// Op::kCm.
Result RunCm(const Call& call);

// Op::kAwaitEvent.
void AwaitCmEvent(const Call& call);

}  // namespace rdmashim::broker
