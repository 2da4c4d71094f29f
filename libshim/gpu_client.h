// The NVIDIA escapes that the broker must look into.
#pragma once

#include "nvidia/rows.h"
#include "libshim/result.h"

namespace rdmashim::shim {

// Null unless `request` is such an escape and `fd` an NVIDIA node.
const dmabuf::Escape* FindInspectedEscape(int fd, uint32_t request);

Result GpuIoctl(int fd, uint32_t request, const dmabuf::Escape& escape, void* argument);

// If `fd` is the driver's list of parameters, makes it a copy that tells the libraries to leave the
// nodes alone.
void EditDriverParameters(int fd);

}  // namespace rdmashim::shim
