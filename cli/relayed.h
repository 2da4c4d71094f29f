// `rdmashim relayed`, by which an agent asks its own node's sandboxes.
#pragma once

#include <string>

namespace rdmashim::cli {

// Reads a relay::Order from the file, and prints relay::Rows or a relay::Failure.
int Relayed(const std::string& file);

}  // namespace rdmashim::cli
