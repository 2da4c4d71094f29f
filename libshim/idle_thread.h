// A thread that does nothing, for as long as this lives. broker/notify/window.h says what it
// proves. libc is not told of it, and it takes no signal.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "base/unique_fd.h"

namespace rdmashim::shim {

class IdleThread {
 public:
  IdleThread();
  IdleThread(const IdleThread&) = delete;
  IdleThread& operator=(const IdleThread&) = delete;
  ~IdleThread();

  // Empty if there is no thread.
  [[nodiscard]] UniqueFd OpenMaps() const;

 private:
  // Both are futexes.
  std::atomic<pid_t> id_ = 0;  // the kernel clears it at the thread's end
  std::atomic<uint32_t> may_end_ = 0;
  alignas(16) std::array<char, 2048> stack_;
};

}  // namespace rdmashim::shim
