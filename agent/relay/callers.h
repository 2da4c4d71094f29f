// The sockets at which this node's `rdmashim --all-nodes` calls.
#pragma once

#include "absl/status/status.h"
#include "agent/relay/fan_out.h"

namespace rdmashim::agent {

// Each caller is served on a thread of its own, for as long as the process lasts.
absl::Status ServeCallers(FanOut fan_out);

}  // namespace rdmashim::agent
