#pragma once

#include <sys/types.h>

#include <cstdint>

namespace rdmashim::broker {

// Names one trapped system call, as seccomp does: by its thread, and an id. Later ids are higher.
struct Notification {
  bool operator==(const Notification&) const = default;
  // Ids can be compared only under one listener, which all of a process's threads share.
  [[nodiscard]] bool IsNewerThan(Notification other) const {
    return static_cast<int64_t>(id - other.id) > 0;
  }
  // Whether `other` must be over, as a thread makes one call at a time.
  [[nodiscard]] bool Follows(Notification other) const {
    return thread == other.thread && IsNewerThan(other);
  }

  pid_t thread;
  uint64_t id;
};

}  // namespace rdmashim::broker
