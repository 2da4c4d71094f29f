#include "broker/core/workers.h"

#include <utility>

#include "base/threads.h"

namespace rdmashim::broker {

bool Workers::Start() {
  const std::lock_guard lock(mutex_);
  return AddThread() && StartDetached([self = shared_from_this()] { self->Watch(); });
}

void Workers::Stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_one();
}

bool Workers::AddThread() {
  if (threads_ > kMostCommands || !StartDetached([self = shared_from_this()] { self->Work(); })) {
    return false;
  }
  ++threads_;
  ++idle_;
  return true;
}

void Workers::Work() {
  UnblockWakeSignal();
  std::unique_lock lock(mutex_);
  thread_ids_.insert(gettid());
  while (!stopped_) {
    lock.unlock();
    const std::optional<seccomp_notif> notification = listener_->Receive();
    lock.lock();
    if (!notification) {
      if (listener_->HasHungUp()) break;
      continue;
    }
    const auto has_room = [this] { return threads_ - idle_ < kMostCommands; };
    stuck_ = !command_ended_.wait_for(lock, stuck_ ? 0 * kTimeout : kTimeout, has_room);
    const bool stuck = stuck_;
    --idle_;
    called_ = true;
    if (!std::exchange(watching_, true)) changed_.notify_one();
    lock.unlock();
    try {
      handler_(*notification, stuck);
    } catch (const std::exception&) {
      // Out of memory or threads. That is this call's failure, not the sandbox's.
      listener_->Reply(notification->id, -ENOMEM);
    }
    lock.lock();
    command_ended_.notify_one();
    if (++idle_ > 1) break;
  }
  thread_ids_.erase(gettid());
  --idle_;
  --threads_;
}

void Workers::Watch() {
  constexpr std::chrono::milliseconds kPeriod(1);
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    changed_.wait(lock, [this] { return watching_ || stopped_; });
    called_ = false;
    changed_.wait_for(lock, kPeriod);
    // With no idle thread, a command that has outlasted a whole period would block all the others.
    if (idle_ == 0 && (!called_ || listener_->HasWaiting())) AddThread();
    watching_ = called_ || idle_ == 0;
  }
  // Before Linux 6.11, a listener that has hung up does not wake a thread that waits on it.
  while (threads_ != 0) {
    for (const pid_t thread : thread_ids_) syscall(SYS_tgkill, getpid(), thread, WakeSignal());
    changed_.wait_for(lock, 10 * kPeriod);
  }
}

}  // namespace rdmashim::broker
