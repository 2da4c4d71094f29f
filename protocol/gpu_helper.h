// Where a call's copy lies in the process that makes it under gpu.strict. The shim points the
// copy's pointers and fds at these places; see broker/session/gpu_helper.h.
#pragma once

#include <cstdint>

namespace rdmashim::protocol {

inline constexpr uintptr_t kGpuCopyAddress = 0x10010000;

// The file that the call is made on, and the one that its parameters name.
inline constexpr int kGpuCopyFd = 1;
inline constexpr int kGpuCopyParameterFd = 2;

// The operand of Op::kGpuCopy.
struct GpuCopy {
  uint32_t request;
  int32_t parameter_fd;  // the caller's, or -1
};

}  // namespace rdmashim::protocol
