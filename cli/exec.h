#pragma once

#include <string>
#include <vector>

namespace rdmashim::cli {

// Becomes the command, found on PATH. If it cannot, says why and returns 126 or 127, as a shell
// does.
int Exec(const std::vector<std::string>& command);

}  // namespace rdmashim::cli
