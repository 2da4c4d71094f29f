// The broker's threads.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "broker/core/listener.h"

namespace rdmashim::broker {

// Returns false, and does not throw, if the system has no thread to give.
bool StartDetached(std::function<void()> work);

// Runs `work` on a thread that never exits, and waits for it. It must not block.
Result OnLastingThread(const std::function<Result()>& work);

// Serves one listener. The thread that receives a notification also handles it, and mostly there is
// one, as the kernel wakes every thread that waits. While calls come, a watcher looks in every
// millisecond and adds a thread if one is kept waiting, so a command that blocks stalls no other.
// Spare threads exit, and an idle sandbox wakes none.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  // Past this many commands at once, further ones wait their turn. But if none ends for so long,
  // they are `stuck`, and until one does, the handler must not block.
  static constexpr size_t kMostCommands = 512;
  static constexpr std::chrono::seconds kPatience{2};
  using Handler = std::function<void(const seccomp_notif&, bool stuck)>;

  Workers(std::shared_ptr<const Listener> listener, Handler handler)
      : listener_(std::move(listener)), handler_(std::move(handler)) {}

  bool Start();
  // Once the listener is deserted. The threads end soon after.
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

// While it lives, a blocking system call in this thread soon fails with EINTR.
class Interrupter {
 public:
  Interrupter();
  Interrupter(const Interrupter&) = delete;
  Interrupter& operator=(const Interrupter&) = delete;
  ~Interrupter();

  // Blocks every other signal, for good: the broker ends when its sandbox does, and a scheduler's
  // SIGTERM to the whole job must not end it before the program has saved its state.
  static void SetUpSignals();

 private:
  int timer_ = -1;
};

}  // namespace rdmashim::broker
