// Turns the program's uverbs commands into requests to the broker.
#pragma once

#include <cstddef>

#include "libshim/device_fds.h"

namespace rdmashim::shim {

// ioctl(fd, RDMA_VERBS_IOCTL, argument)
Result VerbsIoctl(const DeviceFd& device, void* argument);

// write(fd, buffer, size); returns 0 for success.
Result VerbsWrite(const DeviceFd& device, const void* buffer, size_t size);

}  // namespace rdmashim::shim
