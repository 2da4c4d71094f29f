// Asks the sandboxes of a whole cluster, through its agents.
#pragma once

#include "cli/answers.h"
#include "relay/messages.h"

namespace rdmashim::cli {

// Takes a command to the first agent, and returns a Report or a Failure.
using Road = std::function<relay::Message(relay::Command command)>;

Asker AskerOfCluster(Road road);

}  // namespace rdmashim::cli
