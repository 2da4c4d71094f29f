// The broker's threads.
#pragma once

#include <atomic>
#include <functional>

#include "broker/listener.h"

namespace rdmashim::broker {

// Returns false, and does not throw, if the system has no thread to give.
bool StartDetached(std::function<void()> work);

// Keeps one thread free to receive the next notification, so that a command which blocks in the
// kernel stalls no other. Spare threads exit.
class Workers {
 public:
  // Past this many commands at once, further ones wait their turn.
  static constexpr int kMostThreads = 512;

  using Handler = std::function<void(const seccomp_notif&)>;

  Workers(const Listener& listener, Handler handler)
      : listener_(listener), handler_(std::move(handler)) {}

  bool StartOne();

 private:
  void Run();

  const Listener& listener_;
  const Handler handler_;
  std::atomic<int> threads_ = 0;
  std::atomic<int> idle_ = 0;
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
