// The threads that serve calls.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "base/may_block.h"
#include "broker/notify/listener.h"

namespace rdmashim::broker {

// Serves one listener. The kernel wakes every thread that waits there, so only one does: the
// receiver, which also handles what it receives. It gives that part up under MayBlock. The spare
// threads wait in epoll, which wakes one of them only if a call then comes.
//
// While calls come, a watcher looks in every millisecond for a receiver that has blocked without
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
  // Once the listener has hung up. The threads end soon after.
  void Stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void BeforeBlocking() override;
  void AfterBlocking() override;

  void Work();
  void Watch();
  // Whether the next call wakes a spare thread.
  void Arm(bool armed) const;

  // These need the mutex.
  bool AddThread();
  void AlertWatcher();
  bool BecomeReceiver();
  void Vacate(Lock& lock);
  bool WaitAsSpare(Lock& lock);
  void Handle(Lock& lock, const seccomp_notif& notification);

  const std::shared_ptr<const Listener> listener_;
  const Handler handler_;
  const UniqueFd epoll_;
  const UniqueFd linger_;  // a timerfd

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable command_ended_;
  std::set<pid_t> thread_ids_;
  size_t threads_ = 0;
  size_t spares_ = 0;
  size_t unneeded_ = 0;  // the fewest spare threads since `linger_` was set
  size_t commands_ = 0;
  pthread_t receiver_ = 0;
  bool receiving_ = false;  // the receiver is between commands
  bool armed_ = false;
  bool lingering_ = false;
  bool called_ = false;  // since the watcher last looked
  bool watching_ = false;
  bool stuck_ = false;
  bool stopped_ = false;
};

}  // namespace rdmashim::broker
