// Each node's part of a command. Its agent hands the order to the node's own `rdmashim`, which
// knows the brokers of every build.
#pragma once

#include <string>

#include "agent/core/links.h"

namespace rdmashim::agent {

inline constexpr absl::Duration kTicketLife = absl::Seconds(15);

// Serves Service::kCommands. `command` is the path of `rdmashim`.
void ServeOrders(Loop& loop, Links& links, const std::string& command);

}  // namespace rdmashim::agent
