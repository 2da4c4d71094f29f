// Asks brokers. Any user can pose as one, so what comes back is bounded in size and in time.
#pragma once

#include <vector>

#include "control/messages.h"
#include "control/registry.h"

namespace rdmashim::control {

struct Reply {  // NOLINT(bugprone-exception-escape): moving a Json does not throw
  [[nodiscard]] bool dead() const { return absl::IsAborted(answer.status()); }
  [[nodiscard]] bool may_have_changed() const { return answer.ok() || committing; }

  Entry entry;
  pid_t broker = 0;
  absl::StatusOr<Message> answer{};  // of the type that AnswerTo gives
  bool committing = false;           // the broker has said that it begins the change
};

// Asks them side by side, so that one that hangs holds up no other. There is a reply for each,
// unless its sandbox has ended.
std::vector<Reply> Ask(std::vector<Entry> entries, const Message& request);

}  // namespace rdmashim::control
