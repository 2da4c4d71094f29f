#pragma once

#include <sys/types.h>

#include <cstdint>

namespace rdmashim::broker {

// Names one trapped system call, as seccomp does: by its thread, and an id. Later ids are higher.
struct Notification {
  pid_t thread;
  uint64_t id;
};

}  // namespace rdmashim::broker
