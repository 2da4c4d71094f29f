// Whether the calling thread can spin without taking time from another.
#pragma once

#include "base/unique_fd.h"

namespace rdmashim::host {

// Those on which the calling thread may run.
class Cores {
 public:
  Cores();

  [[nodiscard]] unsigned count() const { return count_; }
  // Whether they are enough for all but so many of the machine's runnable tasks.
  [[nodiscard]] bool HaveRoomForAllBut(unsigned tasks) const;

 private:
  const UniqueFd load_;
  unsigned count_ = 0;
};

// Moves the calling thread off that core, if it is there, and leaves it free to return.
void LeaveCore(int core);

// Whether this process's cgroup, or one above it, limits its CPU time.
bool HasCpuQuota();

}  // namespace rdmashim::host
