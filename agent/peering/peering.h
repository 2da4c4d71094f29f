// The agent's part in peers by identity: it serves this node's brokers, and Service::kPeers.
#pragma once

#include <memory>

#include "agent/core/directory.h"
#include "agent/core/links.h"

namespace rdmashim::agent {

class Peering {
 public:
  // For /metrics. All but `sandboxes` and `watched_nodes` only rise.
  struct Counts {
    uint64_t sandboxes = 0;
    uint64_t watched_nodes = 0;
    uint64_t questions = 0;   // from this node's brokers
    uint64_t unanswered = 0;  // of those, for want of another agent or of the engine
    uint64_t declarations_sent = 0;
    uint64_t declarations_answered = 0;
    uint64_t holds_taken_over = 0;
  };

  // On the loop's thread, in the node's mount and PID namespaces. The three must outlive it.
  static absl::StatusOr<std::unique_ptr<Peering>> Start(Loop& loop, Links& links,
                                                        Directory& directory);
  virtual ~Peering() = default;

  [[nodiscard]] virtual Counts counts() const = 0;
};

}  // namespace rdmashim::agent
