// Recognises the QPs that libfabric makes at each start, of every type, only to learn their limits.
// It makes a PD and two CQs with one entry and no channel, and then asks for QPs of one work
// request and some inline data. A program that copies this only keeps a refusal out of the log.
#pragma once

#include <atomic>

#include "verbs/request.h"

namespace rdmashim::broker {

// One for each process. Thread-safe.
class QpProbe {
 public:
  // Takes each of the process's commands that run in the caller.
  bool Includes(const verbs::Request& request) {
    using enum verbs::Resource;
    const verbs::Resource made = request.command->creates;
    if (made == kNone) return false;
    const bool one_entry = request.Number(verbs::Role::kDepth) == 1;
    const bool inlines = request.Number(verbs::Role::kInlineBytes).value_or(0) != 0;
    const Stage last = stage_;
    Stage next = kIdle;
    const bool polled =
        static_cast<int32_t>(request.Number(verbs::Role::kChannel).value_or(UINT32_MAX)) == -1;
    if (made == kCq && one_entry && polled) next = last == kOneCq ? kTwoCqs : kOneCq;
    if (made == kQp && (last == kProbing || (last == kTwoCqs && one_entry && inlines)))
      next = kProbing;
    stage_ = next;
    return next == kProbing;
  }

 private:
  enum Stage : uint8_t { kIdle, kOneCq, kTwoCqs, kProbing };
  std::atomic<Stage> stage_ = kIdle;
};

}  // namespace rdmashim::broker
