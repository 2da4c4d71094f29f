// The BPF program that keeps a cgroup's users from the nodes. Allocates nothing.
#pragma once

#include "base/result.h"
#include "protocol/handshake.h"

namespace rdmashim::sandbox {

// Denies the guarded nodes, in this cgroup v2 folder and below, to every real uid but 0. What was
// denied there stays denied, and no program further down can allow them.
Result DenyToUsers(const char* folder, const protocol::Confinement& confinement);

}  // namespace rdmashim::sandbox
