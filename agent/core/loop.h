// The thread on which the agent's logic runs, so that none of it needs a lock.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rdmashim::agent {

// Is called exactly once, on the loop's thread.
template <typename T>
using Done = std::function<void(absl::StatusOr<T>)>;

// Each callback runs on the loop's thread, and must not block. Only Post may be called elsewhere.
class Loop {
 public:
  virtual ~Loop() = default;

  virtual void Post(std::function<void()> callback) = 0;
  virtual void After(absl::Duration delay, std::function<void()> callback) = 0;
  // Calls back whenever `fd` is readable or has hung up, until the callback returns false. The fd
  // stays the caller's, and may be closed once the loop has destroyed the callback.
  virtual void WhileReadable(int fd, std::function<bool()> callback) = 0;
  // Runs `work`, which may block, on a thread of its own, and then `then` on the loop's.
  virtual void Offload(std::function<void()> work, std::function<void()> then) = 0;
  // A clock that never jumps.
  [[nodiscard]] virtual absl::Time Now() const = 0;
};

}  // namespace rdmashim::agent
