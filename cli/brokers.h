// Finds the brokers of this host, and asks them. Any user can make a broker's socket, so what comes
// from one is bounded, and is checked before it is used.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "control/control_socket.h"

namespace rdmashim::cli {

// The ids of the sandboxes that have a socket, whoever's they are.
absl::StatusOr<std::vector<std::string>> ListSandboxes();

struct Reply {
  std::string sandbox;
  // It has `sandbox`, `uid` and `broker_pid`. kDataLoss: a change began, and no answer came.
  absl::StatusOr<Json> answer;
};

// Asks them side by side, so that one that hangs holds up no other. Those that have just ended, or
// are another user's, are left out. `check` throws Json::exception for a malformed answer.
std::vector<Reply> Ask(const std::vector<std::string>& sandboxes,
                       const control::ControlRequest& request,
                       const std::function<void(Json&)>& check);

// For Command::kStatus and kTraffic.
absl::StatusOr<std::vector<Reply>> AskAllForStatus(const control::ControlRequest& request);

// The answers, with a warning for each that is missing.
Json AnswersOf(std::vector<Reply> replies);
// The ids of those that are missing.
std::vector<std::string> Unanswered(const std::vector<Reply>& replies);

}  // namespace rdmashim::cli
