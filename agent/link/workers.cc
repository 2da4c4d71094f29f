#include "agent/link/workers.h"

#include <system_error>
#include <thread>

namespace rdmashim::agent {

Workers::~Workers() {
  std::unique_lock lock(mutex_);
  is_ending_ = true;
  has_work_.notify_all();
  has_ended_.wait(lock, [&] { return threads_ == 0; });
}

void Workers::Add(std::function<void()> work) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(work));
  if (threads_ - busy_ >= queue_.size() || threads_ == kMostThreads) {
    lock.unlock();
    return has_work_.notify_one();
  }
  try {
    std::thread([this] { Work(); }).detach();
    ++threads_;
  } catch (const std::system_error&) {
    if (threads_ == 0) throw;
  }
}

void Workers::Work() {
  constexpr std::chrono::seconds kLinger(10);
  std::unique_lock lock(mutex_);
  while (has_work_.wait_for(lock, kLinger, [&] { return is_ending_ || !queue_.empty(); }) &&
         !is_ending_) {
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    ++busy_;
    lock.unlock();
    work();
    work = nullptr;
    lock.lock();
    --busy_;
  }
  --threads_;
  has_ended_.notify_all();
}

}  // namespace rdmashim::agent
