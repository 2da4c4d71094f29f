// The threads that serve calls.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <set>

#include "base/may_block.h"
#include "base/mutex.h"
#include "broker/notify/listener.h"

namespace rdmashim::broker {

// Serves one listener. The kernel wakes every thread that waits there, so only one does: the
// receiver, which also handles what it receives. It gives that part up under MayBlock. The spare
// threads wait in epoll, which wakes one of them only if a call then comes. While many commands
// sleep and the cores are full, that call is left to the next thread that wakes anyway.
//
// While calls come, a watcher looks every 10 ms for a receiver that has blocked without
// warning. Spare threads exit after a burst, and an idle sandbox wakes none.
class Workers final : public std::enable_shared_from_this<Workers>, private MayBlock::Observer {
 public:
  // Past this many commands at once, further ones wait their turn. But if none ends for so long,
  // they are `stuck`, and until one does, the handler must not block.
  static constexpr size_t kMostCommands = 512;
  static constexpr std::chrono::seconds kTimeout{2};
  using Handler = std::function<void(const seccomp_notif&, bool stuck)>;

  Workers(std::shared_ptr<const Listener> listener, Handler handler);

  bool Start();
  // Call this once the listener has hung up. The threads end soon after.
  void Stop();

 private:
  void BeforeBlocking() override;
  void AfterBlocking() override;

  void Work();
  void Watch();
  // Whether the next call wakes a spare thread.
  void Arm(bool armed) const;

  bool AddThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AlertWatcher() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool BecomeReceiver() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool MayLeaveCallsToSleepers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Vacate() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool WaitAsSpare() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Handle(const seccomp_notif& notification) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<const Listener> listener_;
  const Handler handler_;
  const UniqueFd epoll_;
  const UniqueFd linger_;  // a timerfd
  const unsigned cores_;

  Mutex<LockRank::kWorkers> mutex_;
  CondVar changed_;
  CondVar command_ended_;
  std::set<pid_t> thread_ids_ ABSL_GUARDED_BY(mutex_);
  size_t threads_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t spares_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t unneeded_ ABSL_GUARDED_BY(mutex_) = 0;  // the fewest spare threads since `linger_` was set
  size_t commands_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t times_left_ ABSL_GUARDED_BY(mutex_) = 0;        // to the sleepers
  bool are_cores_full_ ABSL_GUARDED_BY(mutex_) = false;  // at the watcher's last look
  bool has_woken_ ABSL_GUARDED_BY(mutex_) = false;       // a sleeper has, since the last such time
  pthread_t receiver_ ABSL_GUARDED_BY(mutex_) = 0;
  bool receiving_ ABSL_GUARDED_BY(mutex_) = false;  // the receiver is between commands
  bool armed_ ABSL_GUARDED_BY(mutex_) = false;
  bool lingering_ ABSL_GUARDED_BY(mutex_) = false;
  bool called_ ABSL_GUARDED_BY(mutex_) = false;  // since the watcher last looked
  bool watching_ ABSL_GUARDED_BY(mutex_) = false;
  bool stuck_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmashim::broker
