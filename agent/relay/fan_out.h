// The first agent's part of a command: it asks each node that the selection runs on.
#pragma once

#include <vector>

#include "agent/core/links.h"
#include "relay/messages.h"

namespace rdmashim::agent {

struct Target {
  std::string node;
  std::string endpoint;
  std::vector<std::string> pods{};  // see relay::Scope
};

// Asks the engine, and may block. `user` is 0 for one who may see everybody's jobs.
using FindTargets =
    std::function<absl::StatusOr<std::vector<Target>>(const relay::Scope& scope, uid_t user)>;

class FanOut {
 public:
  // No node's own command may take more than `longest`.
  FanOut(Loop& loop, Links& links, FindTargets find, absl::Duration longest = absl::Minutes(3))
      : loop_(loop), links_(links), find_(std::move(find)), longest_(longest) {}

  // Returns a Report or a Failure. It blocks, so it is for any thread but the loop's. The caller's
  // right to the command has been checked.
  [[nodiscard]] relay::Message Perform(relay::Caller caller, relay::Command command) const;

 private:
  Loop& loop_;
  Links& links_;
  const FindTargets find_;
  const absl::Duration longest_;
};

}  // namespace rdmashim::agent
