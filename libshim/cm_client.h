// Turns the program's rdma_cm commands into requests to the broker.
#pragma once

#include <cstddef>

#include "libshim/device_fds.h"

namespace rdmashim::shim {

// write(fd, buffer, size); returns 0 for success. Waiting for an event is a cancellation point.
Result CmWrite(const DeviceFd& device, const void* buffer, size_t size);

}  // namespace rdmashim::shim
