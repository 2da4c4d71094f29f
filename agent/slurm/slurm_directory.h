// Who is where, by slurmctld's word. It asks through squeue and sinfo, on PATH.
#pragma once

#include <memory>

#include "agent/core/directory.h"

namespace rdmashim::agent {

// Each node's agent is at its NodeAddr, on this port.
std::unique_ptr<Directory> MakeSlurmDirectory(Loop& loop, int port);

}  // namespace rdmashim::agent
