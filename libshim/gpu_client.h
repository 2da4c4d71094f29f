// The NVIDIA escapes that the broker must look into.
#pragma once

#include "libshim/result.h"
#include "nvidia/rows.h"

namespace rdmashim::shim {

// Null unless `request` is such an escape and `fd` an NVIDIA node.
const nvidia::Escape* FindInspectedEscape(int fd, uint32_t request);

Result GpuIoctl(int fd, uint32_t request, const nvidia::Escape& escape, void* argument);

// If `fd` is the driver's list of parameters, makes it a copy that tells the libraries to leave the
// nodes alone.
void EditDriverParameters(int fd);

}  // namespace rdmashim::shim
