#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/may_block.h"
#include "base/mutex.h"

namespace rdmashim {

// A mutex for every key. The keys share one rank, so a thread may hold only one of them.
template <LockRank kRank>
class KeyedMutex {
  template <LockRank>
  friend class KeyedLock;

  Mutex<LockRank::kHeldKeys> mutex_;
  CondVar released_;
  std::vector<uint64_t> held_ ABSL_GUARDED_BY(mutex_);  // few, as each has a thread
};

template <LockRank kRank>
class ABSL_SCOPED_LOCKABLE KeyedLock {
 public:
  KeyedLock(KeyedMutex<kRank>& owner, uint64_t key)
      ABSL_EXCLUSIVE_LOCK_FUNCTION(lock_order::Of<kRank>::lock_rank)
      : owner_(owner), key_(key) {
    lock_order::NoteLock(kRank);
    const MutexLock lock(owner_.mutex_);
    Await(owner_.released_, owner_.mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(owner_.mutex_) {
      return std::ranges::count(owner_.held_, key_) == 0;
    });
    owner_.held_.push_back(key_);
  }
  KeyedLock(const KeyedLock&) = delete;
  KeyedLock& operator=(const KeyedLock&) = delete;
  ~KeyedLock() ABSL_UNLOCK_FUNCTION() {
    const MutexLock lock(owner_.mutex_);
    std::erase(owner_.held_, key_);
    owner_.released_.NotifyAll();
    lock_order::NoteUnlock(kRank);
  }

 private:
  KeyedMutex<kRank>& owner_;
  uint64_t key_;
};

}  // namespace rdmashim
