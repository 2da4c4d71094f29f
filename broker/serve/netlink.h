// The sandbox's view of the host: the rules for /sys, and RDMA netlink.
#pragma once

#include "broker/core/call.h"

namespace rdmashim::broker {

// Op::kView.
void GiveView(const Call& call);

// The trapped socket(AF_NETLINK, type, NETLINK_RDMA).
void OpenNetlink(const Call& call, int type);

}  // namespace rdmashim::broker
