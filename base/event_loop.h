// The main thread's epoll loop. It sleeps until something happens, and callbacks must not block.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "base/unique_fd.h"

namespace rdmashim {

// Thread-safe.
class EventLoop {
 public:
  using Token = uint64_t;  // never 0

  EventLoop();

  // Calls back once, when `fd` has one of `events` or hangs up. Returns 0 on failure.
  [[nodiscard]] Token Once(int fd, uint32_t events, std::function<void()> callback);

  // Must come before the fd is closed. A callback that has already been picked up still runs.
  void Cancel(Token token);

  // Waits for one event, and runs its callback.
  void Step();

 private:
  struct Watch {
    int fd;
    std::function<void()> callback;
  };

  std::function<void()> Take(Token token);

  UniqueFd epoll_;
  Mutex<LockRank::kEventLoop> mutex_;
  Token last_token_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<Token, Watch> watches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim
