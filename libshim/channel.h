// The trapped ioctl that reaches the broker. It needs no fd of the shim's own.
#pragma once

#include <cstdint>

#include "base/signals.h"
#include "libshim/result.h"
#include "protocol/call.h"

namespace rdmashim::shim {

// Makes a trapped system call that natively no signal interrupts.
//
// A signal makes the kernel abandon the notification, and with SA_RESTART send it again unseen, so
// a timer that is quicker than the broker would starve the call. The signals that end a program
// stay open, for the case that the broker never answers.
template <typename Attempt>
Result Uninterrupted(Attempt attempt) {
  constexpr uint64_t kOpen = SignalBit(SIGHUP) | SignalBit(SIGINT) | SignalBit(SIGQUIT) |
                             SignalBit(SIGTERM) | SignalBit(SIGSYS);
  const BlockedSignals blocked(~kOpen);
  Result result = attempt();
  if (result != -EINTR) return result;
  const BlockedSignals all;
  while (result == -EINTR) result = attempt();
  return result;
}

struct Call {
  protocol::Op op;
  int fd = -1;
  uint64_t operand = 0;
  uint64_t session = 0;
  uint8_t slot = 0;
  uint64_t sequence = 0;
  uint32_t request = protocol::kCallRequest;

  // One system call, which a signal may interrupt.
  [[nodiscard]] Result Attempt() const;

  // Never fails with EINTR. A repeat has the same sequence number, and so gets the first's result.
  [[nodiscard]] Result Ask() const;

  // The same, but if the broker is dead, says so once and fails with EIO.
  [[nodiscard]] Result Send() const;

  // Turns what Attempt returned into what the program should see.
  static Result Interpret(Result result);
};

// Op::kLookupNode for a file, as fstatat names it. -ENODEV if that is no node. It keeps errno.
Result LookUpNode(int folder, const char* path, int flags = 0);

}  // namespace rdmashim::shim
