// Between decoding and the needs: [rdma.set] edits the broker's copy of a command, so that the
// rules judge what the kernel will be given.
#pragma once

#include <set>

#include "absl/container/inlined_vector.h"
#include "broker/session/call.h"
#include "broker/stages/decode.h"
#include "broker/stages/needs.h"
#include "control/connection.h"

namespace rdmashim::broker {

// What the settings have made of one command.
class PathEdits {
 public:
  struct Edit {
    auto operator<=>(const Edit&) const = default;

    policy::Key key;
    uint8_t asked;
    uint8_t used;
    bool is_applied;  // or else a layer that does not enforce would have used it
  };

  explicit PathEdits(const NeedsContext& context) : context_(context) {}

  // Each returns the value to use, and notes a difference. `key` is that of a map.
  uint8_t Map(policy::Key key, uint8_t asked, bool lacks_ecn = false);
  // For a class that rdma_cm has taken from the peer or from its id, where it may have been set.
  uint8_t MapProposedClass(uint8_t proposed);
  void Note(policy::Key key, uint8_t asked, uint8_t used, uint8_t wanted);

  // The command must not run. Without a fault it is a library's probe.
  void Fail(int error, std::optional<control::Fault> fault);

  [[nodiscard]] std::span<const Edit> list() const { return edits_; }

  policy::Needs needs;
  std::optional<control::Fault> fault;
  std::optional<control::PathValues> asked;  // for the QP's primary path
  bool hides_answer = false;                 // of a DEVX query of a GID

 private:
  const NeedsContext& context_;
  absl::InlinedVector<Edit, 4> edits_;
};

// A uverbs command: its paths, a DEVX inbox, or EFA's creation of a QP. Only a command that runs in
// the broker has a `file`.
void SetPaths(const NeedsContext& context, const Call& call, const VerbsFile* file,
              DecodedRequest& decoded, PathEdits& edits);

// Tells the caller's trace of each edit, and the log of each kind of edit once. Thread-safe.
class EditLog {
 public:
  explicit EditLog(const policy::Layers& layers) : layers_(layers) {}

  void Record(const Call& call, const char* command, const std::string& device,
              const PathEdits& edits) const;

 private:
  const policy::Layers& layers_;
  mutable Mutex<LockRank::kReported> mutex_;
  mutable std::set<std::pair<PathEdits::Edit, std::string>> recorded_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
