// Turns the program's uverbs commands into requests to the broker.
#pragma once

#include <cstddef>

#include "libshim/device_fds.h"
#include "libshim/slot.h"

namespace rdmashim::shim {

// ioctl(fd, RDMA_VERBS_IOCTL, argument)
Result VerbsIoctl(const DeviceFd& device, void* argument);

// The same, if it is a GID query in the middle of a scan.
std::optional<Result> ContinueGidScan(int fd, void* argument);

// write(fd, buffer, size); returns 0 for success.
Result VerbsWrite(const DeviceFd& device, const void* buffer, size_t size);

// Copies the ioctl into the mailbox and decodes it there.
Result GatherVerbs(int fd, const void* argument, Slot& slot, verbs::Request& request);

// Reads the new QP's handle and number from the outputs of a create_qp.
protocol::NewQp NewQpOf(const verbs::Request& request, const ib_uverbs_attr* attrs);

}  // namespace rdmashim::shim
