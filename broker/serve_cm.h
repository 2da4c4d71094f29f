// rdma_cm commands. One node serves every device and the kernel picks which, so the broker asks it
// about an id before each use.
#pragma once

#include "broker/call.h"

namespace rdmashim::broker {

// Op::kCm.
Result RunCm(const Call& call);

// Op::kAwaitEvent.
void AwaitCmEvent(const Call& call);

}  // namespace rdmashim::broker
