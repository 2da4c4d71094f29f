#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "base/may_block.h"

namespace rdmashim {

// A mutex for every key.
class KeyedMutex {
 public:
  class Lock {
   public:
    Lock(KeyedMutex& owner, uint64_t key) : owner_(owner), key_(key) {
      std::unique_lock lock(owner_.mutex_);
      Await(owner_.released_, lock, [&] { return owner_.held_.insert(key_).second; });
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() {
      const std::lock_guard lock(owner_.mutex_);
      owner_.held_.erase(key_);
      owner_.released_.notify_all();
    }

   private:
    KeyedMutex& owner_;
    uint64_t key_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  absl::flat_hash_set<uint64_t> held_;
};

}  // namespace rdmashim
