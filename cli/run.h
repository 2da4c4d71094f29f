// `rdmashim run`.
#pragma once

#include <string>
#include <vector>

#include "broker/config.h"

namespace rdmashim::cli {

// Confines this process and then becomes the command. Returns the exit status if it cannot.
int Run(const broker::Options& options, const std::vector<std::string>& command);

}  // namespace rdmashim::cli
