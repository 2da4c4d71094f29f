// The nodes that a selection runs on, by the API server's word.
#pragma once

#include "agent/kubernetes/api.h"
#include "agent/relay/fan_out.h"

namespace rdmashim::agent {

// Each node's agent is at the node's address, on this port. `api` must be thread-safe.
FindTargets KubernetesTargets(Api& api, int port);

}  // namespace rdmashim::agent
