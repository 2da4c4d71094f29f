#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "base/result.h"

namespace rdmashim::shim {

// Never a cancellation point, and never one of the shim's own wrappers.
template <typename... Args>
Result Syscall(long number, Args... args) {
  const long result = syscall(number, args...);
  return result < 0 ? -errno : result;
}

// Puts errno back at the end of the scope.
class KeepErrno {
 public:
  KeepErrno() = default;
  KeepErrno(const KeepErrno&) = delete;
  KeepErrno& operator=(const KeepErrno&) = delete;
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

// Runs a slow path for a wrapper, which changes errno only when it fails.
template <typename Work>
long ToLibc(Work work) {
  const int saved = errno;
  const Result result = work();
  errno = result < 0 ? static_cast<int>(-result) : saved;
  return result < 0 ? -1 : result;
}

}  // namespace rdmashim::shim
