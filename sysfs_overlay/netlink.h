// Questions to the kernel's RDMA netlink.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

namespace rdmashim::sysfs {

// The thread that created a QP on this port, if both still exist and the thread is in this PID
// namespace.
std::optional<pid_t> QpCreator(uint32_t device_index, uint32_t port, uint32_t qp_number);

}  // namespace rdmashim::sysfs
