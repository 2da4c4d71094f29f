// The broker's mutexes, and the order in which they are taken.
#pragma once

#include <cstdint>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace rdmashim {

// A thread may take a lock only if its rank comes after those of all that the thread holds.
enum class LockRank : uint8_t {
  kAdmission,    // Admission: the filters and members that tasks share
  kCompiling,    // Sandbox: one nested launch's policy is compiled at a time
  kChanging,     // Sandbox: a change of policy, or a member's entry
  kSandbox,      // Sandbox: its lists
  kLaunches,     // Member: its nested launches
  kGenerations,  // Member: its generations
  kLabels,       // ProcessLabels
};

template <LockRank kRank>
class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

template <LockRank kRank>
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex<kRank>& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  Mutex<kRank>& mutex_;
};

}  // namespace rdmashim
