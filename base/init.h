// Being a container's first process.
#pragma once

#include <string>
#include <vector>

namespace rdmashim {

// Runs the command as a child in the terminal's foreground, passes signals on to it, reaps whatever
// is orphaned, and returns its status.
int Supervise(const std::vector<std::string>& command);

}  // namespace rdmashim
