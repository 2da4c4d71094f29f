// `rdmashim-agent serve`: the agent of a Slurm node.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "control/peers.h"

namespace rdmashim::agent {

struct ServeSettings {
  std::string listen{};
  std::string metrics{};  // empty for none
  std::string key_file = control::kAgentKeyPath;
};

// Returns only if it cannot start. It needs no orderly end, as it stores nothing.
absl::Status Serve(const ServeSettings& settings);

}  // namespace rdmashim::agent
