// The commands `key` and `serve`, and what any command of the agent's begins with.
#pragma once

#include <functional>

#include "absl/status/status.h"

namespace CLI {
class App;
}  // namespace CLI

namespace rdmashim::agent {

// Adds a subcommand, and returns it so that it can be given options.
using AddCommand =
    std::function<CLI::App*(const char* name, const char* what, std::function<absl::Status()> run)>;

// Returns the exit status. `add_more` may add other commands.
int RunAgent(int argc, char** argv,
             const std::function<void(CLI::App& app, const AddCommand& add)>& add_more = {});

}  // namespace rdmashim::agent
