#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>

namespace rdmashim {

constexpr uint64_t SignalBit(int signal) { return uint64_t{1} << (signal - 1); }

// Holds back signals from this thread. By default that is all, glibc's own for cancellation too.
class BlockedSignals {
 public:
  explicit BlockedSignals(uint64_t signals = UINT64_MAX) {
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &signals, &saved_, sizeof signals);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { syscall(SYS_rt_sigprocmask, SIG_SETMASK, &saved_, nullptr, sizeof saved_); }

 private:
  uint64_t saved_ = 0;
};

}  // namespace rdmashim
