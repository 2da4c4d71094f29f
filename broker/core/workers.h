// The threads that serve calls.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "broker/core/listener.h"

namespace rdmashim::broker {

// Serves one listener. The thread that receives a notification also handles it, and mostly there is
// one, as the kernel wakes every thread that waits. While calls come, a watcher looks in every
// millisecond and adds a thread if one is kept waiting, so a command that blocks stalls no other.
// Spare threads exit, and an idle sandbox wakes none.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  // Past this many commands at once, further ones wait their turn. But if none ends for so long,
  // they are `stuck`, and until one does, the handler must not block.
  static constexpr size_t kMostCommands = 512;
  static constexpr std::chrono::seconds kTimeout{2};
  using Handler = std::function<void(const seccomp_notif&, bool stuck)>;

  Workers(std::shared_ptr<const Listener> listener, Handler handler)
      : listener_(std::move(listener)), handler_(std::move(handler)) {}

  bool Start();
  // Once the listener has hung up. The threads end soon after.
  void Stop();

 private:
  bool AddThread();  // needs the mutex
  void Work();
  void Watch();

  const std::shared_ptr<const Listener> listener_;
  const Handler handler_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable command_ended_;
  std::set<pid_t> thread_ids_;
  size_t threads_ = 0;
  size_t idle_ = 0;
  bool called_ = false;  // since the watcher last looked
  bool watching_ = false;
  bool stuck_ = false;
  bool stopped_ = false;
};

}  // namespace rdmashim::broker
