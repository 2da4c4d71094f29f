// The NVIDIA ioctls that the filter traps. All but the export run in the caller, on its own
// argument, which the driver writes back whole and so cannot be sealed: docs/gpudirect.md says what
// that leaves to a racing thread.
#pragma once

#include "broker/core/call.h"

namespace rdmashim::broker {

// `call` has a session if it came from the shim.
void VetGpuIoctl(const Call& call, uint32_t request);

// Op::kPassMemory.
Result ReceiveMemory(const Call& call);

// Op::kExport.
Result ExportDmabuf(const Call& call);

}  // namespace rdmashim::broker
