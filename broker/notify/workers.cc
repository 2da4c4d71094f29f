#include "broker/notify/workers.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/threads.h"
#include "host/cores.h"

namespace rdmashim::broker {

Workers::Workers(std::shared_ptr<const Listener> listener, Handler handler)
    : listener_(std::move(listener)),
      handler_(std::move(handler)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      linger_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)),
      cores_(host::Cores().count()) {}

bool Workers::Start() {
  const auto add = [this](int fd, uint32_t events) {
    epoll_event event{.events = events, .data = {.fd = fd}};
    return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
  };
  const MutexLock lock(mutex_);
  return add(listener_->fd(), EPOLLONESHOT) && add(linger_.get(), EPOLLIN) && AddThread() &&
         StartDetached([self = shared_from_this()] { self->Watch(); });
}

void Workers::Stop() {
  const MutexLock lock(mutex_);
  stopped_ = true;
  changed_.NotifyOne();
}

void Workers::Arm(bool armed) const {
  epoll_event event{.events = EPOLLONESHOT | (armed ? EPOLLIN : 0U),
                    .data = {.fd = listener_->fd()}};
  epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, listener_->fd(), &event);
}

bool Workers::AddThread() {
  if (threads_ > kMostCommands || !StartDetached([self = shared_from_this()] { self->Work(); })) {
    return false;
  }
  ++threads_;
  ++spares_;
  return true;
}

void Workers::AlertWatcher() {
  called_ = true;
  if (!std::exchange(watching_, true)) changed_.NotifyOne();
}

// Returns whether this thread is the receiver now.
bool Workers::BecomeReceiver() {
  if (receiver_ == 0) {
    receiver_ = pthread_self();
    // Among many callers, a spare thread has mostly been woken already, or is about to be needed.
    // But with one core, one that wakes in vain keeps the receiver waiting.
    const bool is_crowded = cores_ > 1 && (are_cores_full_ || commands_ > 1);
    if (!is_crowded && std::exchange(armed_, false)) Arm(false);
  }
  return receiver_ == pthread_self();
}

// Gives up the receiver's role. Arm(true) must follow once the mutex is released, so that the
// thread which it wakes can run at once. At worst a spare thread then wakes for nothing.
void Workers::Vacate() {
  receiver_ = 0;
  armed_ = true;
  if (spares_ == 0) AddThread();
}

// A thread that finds a call waiting as it wakes saves a switch of tasks. The call waits for a part
// of one sleep, which is free only while the cores are full. The watcher steps in if none wakes.
bool Workers::MayLeaveCallsToSleepers() {
  constexpr size_t kFewestSleepers = 12;
  // Each thread that has found no call is a spare, and stands for a caller that may be waiting now.
  constexpr size_t kSleepersForEachSpare = 4;
  // Only a spare thread can add to the sleepers, as more ranks begin to call.
  constexpr size_t kPeriodOfWaking = 16;
  return are_cores_full_ &&
         commands_ >= std::max(kFewestSleepers, kSleepersForEachSpare * spares_) &&
         std::exchange(has_woken_, false) && ++times_left_ % kPeriodOfWaking != 0;
}

void Workers::BeforeBlocking() {
  MutexLock lock(mutex_);
  if (receiver_ != pthread_self()) return;
  receiver_ = 0;
  if (MayLeaveCallsToSleepers()) return;
  const bool was_armed = armed_;
  Vacate();
  lock.unlock();
  if (!was_armed) Arm(true);
}

// Takes the receiver's role back before the answer, so that the caller's next call wakes no thread.
void Workers::AfterBlocking() {
  const MutexLock lock(mutex_);
  has_woken_ = true;
  if (BecomeReceiver()) AlertWatcher();
}

// Returns false if this thread has not been needed for a while. One timer serves all the spare
// threads, as a timeout on each wait would cost more. It wakes one after another until it is reset.
bool Workers::WaitAsSpare() {
  ++spares_;
  if (!std::exchange(lingering_, true)) {
    constexpr itimerspec kLinger = {{}, {0, 100'000'000}};
    timerfd_settime(linger_.get(), 0, &kLinger, nullptr);
    unneeded_ = spares_;
  }
  mutex_.unlock();
  epoll_event event{};
  const bool woken = epoll_wait(epoll_.get(), &event, 1, -1) == 1;
  mutex_.lock();
  --spares_;
  const bool timed_out = woken && event.data.fd == linger_.get();
  const bool exits = timed_out && unneeded_ != 0 && receiver_ != 0;
  unneeded_ = std::min(unneeded_ - (exits ? 1 : 0), spares_);
  if (timed_out && !exits) lingering_ = false;
  if (woken && !timed_out) armed_ = false;
  return !exits;
}

void Workers::Handle(const seccomp_notif& notification) {
  const auto has_room = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return commands_ < kMostCommands;
  };
  stuck_ = !has_room() && (stuck_ || !command_ended_.WaitFor(mutex_, kTimeout, has_room));
  const bool stuck = stuck_;
  receiving_ = false;
  ++commands_;
  AlertWatcher();
  mutex_.unlock();
  try {
    handler_(notification, stuck);
  } catch (const std::exception&) {
    // Out of memory or threads. That is this call's failure, not the sandbox's.
    listener_->Reply(notification.id, -ENOMEM);
  }
  mutex_.lock();
  if (commands_-- >= kMostCommands) command_ended_.NotifyOne();
}

void Workers::Work() {
  UnblockWakeSignal();
  MayBlock::Observe(this);
  MutexLock lock(mutex_);
  thread_ids_.insert(gettid());
  --spares_;
  while (!stopped_) {
    if (!BecomeReceiver()) {
      if (WaitAsSpare()) continue;
      break;
    }
    receiving_ = true;
    lock.unlock();
    const std::optional<seccomp_notif> notification = listener_->Receive();
    lock.lock();
    if (notification) {
      Handle(*notification);
    } else if (listener_->HasHungUp()) {
      break;
    }
  }
  MayBlock::Observe(nullptr);
  thread_ids_.erase(gettid());
  --threads_;
}

void Workers::Watch() {
  // Each look costs two switches of tasks, and a command seldom blocks without warning.
  constexpr std::chrono::milliseconds kPeriod(10);
  const MutexLock lock(mutex_);
  while (!stopped_) {
    changed_.Wait(mutex_,
                  [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return watching_ || stopped_; });
    called_ = false;
    const std::clock_t used = std::clock();
    const auto began = std::chrono::steady_clock::now();
    changed_.WaitFor(mutex_, kPeriod);
    // The callers and the kernel's threads take the rest.
    constexpr double kShareOfFullCores = 0.6;
    const std::chrono::duration<double> passed = std::chrono::steady_clock::now() - began;
    are_cores_full_ = static_cast<double>(std::clock() - used) >
                      kShareOfFullCores * cores_ * passed.count() * CLOCKS_PER_SEC;
    // A command that has outlasted a whole period would block all the others.
    if (!receiving_ &&
        (receiver_ == 0 ? spares_ == 0 || !armed_ : !called_ || listener_->HasWaiting())) {
      Vacate();
      const MutexUnlock unlocked(mutex_);
      Arm(true);
    }
    watching_ = called_ || (!receiving_ && (receiver_ != 0 || spares_ == 0));
  }
  // Before Linux 6.11, a listener that has hung up does not wake a thread that waits on it.
  while (threads_ != 0) {
    for (const pid_t thread : thread_ids_) syscall(SYS_tgkill, getpid(), thread, WakeSignal());
    changed_.WaitFor(mutex_, kPeriod);
  }
}

}  // namespace rdmashim::broker
