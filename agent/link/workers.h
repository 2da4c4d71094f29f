// Threads for work that blocks. There are as many as there is work, so that none waits behind a
// program that hangs, and an idle agent has none.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace rdmashim::agent {

class Workers {
 public:
  // Past this, work does wait.
  static constexpr size_t kMostThreads = 1024;

  // Waits for the work that has begun, and drops the rest.
  ~Workers();

  // Throws std::system_error if it has no thread and the system gives none.
  void Add(std::function<void()> work);

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_ended_;
  std::deque<std::function<void()>> queue_;
  size_t threads_ = 0;
  size_t busy_ = 0;
  bool is_ending_ = false;
};

}  // namespace rdmashim::agent
