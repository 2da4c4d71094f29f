// The nodes that a selection runs on, by slurmctld's word. It asks squeue and sinfo, on PATH.
#pragma once

#include "agent/relay/fan_out.h"

namespace rdmashim::agent {

// Each node's agent is at its NodeAddr, on the port of this agent's endpoint. This node counts
// among all nodes even if Slurm does not know it, as it may not know a login node.
FindTargets SlurmTargets(const std::string& own_endpoint);

}  // namespace rdmashim::agent
