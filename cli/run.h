// The subcommands that run a command.
#pragma once

#include <string>
#include <vector>

#include "broker/state/configure.h"
#include "confine/enter.h"

namespace rdmashim::cli {

// `rdmashim run`: confines this process and then becomes the command. Returns the exit status if it
// cannot, or if as PID 1 it stays to supervise.
int Run(broker::Options options, confine::Named policy_named,
        const std::vector<std::string>& command);

// `rdmashim learn`. Returns the command's exit status.
int Learn(const std::string& output, const std::vector<std::string>& accept,
          const std::vector<std::string>& command);

}  // namespace rdmashim::cli
