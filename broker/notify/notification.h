#pragma once

#include <sys/types.h>

#include <cstdint>

namespace rdmashim::broker {

// Names one trapped system call, as seccomp does: by its thread, and an id. Later ids are higher.
struct Notification {
  // This means something only under one listener, as a process has.
  [[nodiscard]] bool IsNewerThan(Notification other) const {
    return static_cast<int64_t>(id - other.id) > 0;
  }
  // A thread makes one call at a time, so the other is then over.
  [[nodiscard]] bool Follows(Notification other) const {
    return thread == other.thread && IsNewerThan(other);
  }

  pid_t thread;
  uint64_t id;
};

}  // namespace rdmashim::broker
