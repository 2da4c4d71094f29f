// The subcommands that run a command.
#pragma once

#include <string>
#include <vector>

#include "control/launch.h"
#include "grant/grant.h"

namespace rdmashim::cli {

struct LaunchOptions {
  std::string policy{};  // a path; empty for the default policy
  grant::Narrowing narrowing{};
  std::string learn{};  // if set, allow everything, and add what was learnt to this file
};

// `rdmashim run`: confines this process and then becomes the command. Returns the exit status if it
// cannot, or if as PID 1 it stays to supervise.
int Run(LaunchOptions options, control::Named policy_named,
        const std::vector<std::string>& command);

// `rdmashim learn`. Returns the command's exit status.
int Learn(const std::string& output, const std::vector<std::string>& accept,
          const std::vector<std::string>& command);

}  // namespace rdmashim::cli
