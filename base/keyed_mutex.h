#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "base/may_block.h"

namespace rdmashim {

// A mutex for every key.
class KeyedMutex {
 public:
  class Lock {
   public:
    Lock(KeyedMutex& owner, uint64_t key) : owner_(owner), key_(key) {
      std::unique_lock lock(owner_.mutex_);
      Await(owner_.released_, lock, [&] { return std::ranges::count(owner_.held_, key_) == 0; });
      owner_.held_.push_back(key_);
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() {
      const std::lock_guard lock(owner_.mutex_);
      std::erase(owner_.held_, key_);
      owner_.released_.notify_all();
    }

   private:
    KeyedMutex& owner_;
    uint64_t key_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::vector<uint64_t> held_;  // few, as each has a thread
};

}  // namespace rdmashim
