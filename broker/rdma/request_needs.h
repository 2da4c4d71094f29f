// The needs that follow from a uverbs or rdma_cm request's bytes, and from how it came.
#pragma once

#include <sys/types.h>

#include "broker/stages/decode.h"
#include "broker/stages/needs.h"

namespace rdmashim::broker {

// `device` is where the request is said to go, if that is known. `rights_were_proposed`: it is a
// modify_qp, with the very access flags that rdma_cm gave this process.
policy::Needs RequestNeeds(const policy::RequestRules& rules, const DecodedRequest& decoded,
                           const grant::GrantedDevice* device, bool rights_were_proposed);

// Checks that a request may run in the caller, whose ioctl names `address` in this slot of the
// window.
policy::Needs SealedRouteNeeds(const verbs::Request& request, uintptr_t address, size_t slot);

// Checks that the broker may run a request for `thread`, on a file of this driver.
policy::Needs BrokerRouteNeeds(const verbs::Request& request, uint32_t driver, pid_t thread);

// NVIDIA's out-of-tree RDMA core lets a path have only a GID of the calling thread's network
// namespace, and that thread would be the broker's. Linux's own core does not ask.
policy::Needs NetworkNeeds(const verbs::Request& request, const host::RdmaDevice& device,
                           pid_t thread);

// Whether the needs of a command that runs in the broker depend on the thread that sent it: on its
// capabilities, its cgroup or its network namespace.
bool AsksAboutCaller(const DecodedRequest& decoded);

}  // namespace rdmashim::broker
