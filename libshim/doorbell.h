// The fast route for Soft-RoCE's send doorbell; the other half is
// broker/rdma/objects/doorbell_thread.h.
//
// A post on this route has no result. So a QP takes it only after a post has succeeded the slow
// way, and leaves it with any command that could change its state.
#pragma once

#include <cstdint>

#include "libshim/process.h"

namespace rdmashim::shim {

void MarkQp(Process& process, int fd, uint32_t qp_handle, bool ready);
void ForgetQps(Process& process, int fd);

// Returns false if the post must go the slow way.
bool RingWithoutWaiting(Process& process, int fd, uint32_t qp_handle);

}  // namespace rdmashim::shim
