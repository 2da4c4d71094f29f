// Starting a daemon's threads, and waking them from system calls.
#pragma once

#include <csignal>
#include <functional>

#include "base/result.h"

namespace rdmashim {

// Returns false, and does not throw, if the system has no thread to give.
bool StartDetached(std::function<void()> work);

// Runs `work` on a thread of its own, and waits for it. That is for what changes credentials:
// rdma_cm serves only the very ones that opened its file, and a thread never gets those back.
// Throws std::system_error if there is no thread.
void OnScratchThread(const std::function<void()>& work);

// Runs `work` on a thread that never exits, and waits for it. It must not block.
Result OnLastingThread(const std::function<Result()>& work);

// Blocks every signal for good, before any thread starts. The broker ends when its sandbox does: a
// scheduler's SIGTERM to the whole job must not end it before the program has saved its state.
void BlockAllSignals();

// Sent to a thread that has called UnblockWakeSignal, it makes a system call fail with EINTR.
inline int WakeSignal() { return SIGRTMIN; }
void UnblockWakeSignal();

// For a process that uses an Interrupter, and has not called BlockAllSignals.
void CatchInterrupts();

// While it lives, a blocking system call in this thread soon fails with EINTR.
class Interrupter {
 public:
  Interrupter();
  Interrupter(const Interrupter&) = delete;
  Interrupter& operator=(const Interrupter&) = delete;
  ~Interrupter();

 private:
  int timer_ = -1;
};

}  // namespace rdmashim
