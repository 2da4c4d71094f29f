// NVIDIA's classes and controls under gpu.strict: the driver gets a copy that the broker has
// vetted.
#pragma once

#include "libshim/slot.h"
#include "nvidia/rows.h"

namespace rdmashim::shim {

// Edits the argument, and what it points to, as the driver would.
Result StrictGpuIoctl(Process& process, Slot& slot, int fd, const nvidia::Escape& escape,
                      void* argument);

}  // namespace rdmashim::shim
