// The trapped ioctl that reaches the broker. It needs no fd of the shim's own.
#pragma once

#include <cstdint>

#include "libshim/result.h"
#include "protocol/call.h"

namespace rdmashim::shim {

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

  // Never fails with EINTR.
  [[nodiscard]] Result Ask() const;

  // The same, but if the broker is dead, says so once and fails with EIO.
  [[nodiscard]] Result Send() const;

  // Turns what Attempt returned into what the program should see.
  static Result Interpret(Result result);
};

}  // namespace rdmashim::shim
