// The kernel charges a new object to the rdma cgroup of the thread that makes it. What the broker
// makes for a caller must count against the caller's limit, and not escape it.
#pragma once

#include <sys/types.h>

#include <string>

namespace rdmashim::broker {

// The thread's rdma cgroup, if a limit applies there that does not apply to the broker; else empty.
std::string RdmaCgroupToJoin(pid_t thread);

}  // namespace rdmashim::broker
