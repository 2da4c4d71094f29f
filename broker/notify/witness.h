// Evidence that a process still has the same address space.
//
// The broker does not see an exec. But an exec ends every thread id of a process but the first, and
// the new program does not start until they have gone. So while another thread lives, there has
// been none. A process with one thread has no such evidence.
#pragma once

#include <sys/types.h>

#include <memory>

#include "base/mutex.h"
#include "base/unique_fd.h"

namespace rdmashim::broker {

// A thread other than its process's first.
class Witness {
 public:
  Witness(pid_t process, pid_t thread);

  // Whether it still lives, and `caller` is a thread of the same process.
  [[nodiscard]] bool VouchesFor(pid_t caller) const;
  [[nodiscard]] bool IsAlive() const;

 private:
  const pid_t process_;
  const pid_t thread_;
  const UniqueFd file_;  // it stays with the thread, whoever gets the id later
};

// Finds and caches a witness for one process. Thread-safe.
class Witnesses {
 public:
  explicit Witnesses(pid_t process) : process_(process) {}

  // Returns null if no witness is known. The process's threads are listed only now and then.
  std::shared_ptr<const Witness> Find();

 private:
  const pid_t process_;
  Mutex<LockRank::kWitnesses> mutex_;
  std::shared_ptr<const Witness> current_ ABSL_GUARDED_BY(mutex_);
  unsigned misses_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace rdmashim::broker
