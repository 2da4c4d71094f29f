// The kernel answers a bad pointer with EFAULT, so the shim must not crash on one.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstddef>
#include <cstdint>

#include "libshim/result.h"

namespace rdmashim::shim {

enum class Use : uint8_t { kRead = MADV_POPULATE_READ, kWrite = MADV_POPULATE_WRITE };

// Faults the pages in as that use of them would, and changes nothing in them.
inline bool IsUsable(const void* pointer, size_t size, Use use) {
  if (size == 0) return true;
  const auto begin = reinterpret_cast<uintptr_t>(pointer);
  const uintptr_t end = begin + size;
  if (end < begin) return false;
  // Requests are mostly built on the stack, a few frames up.
  constexpr uintptr_t kNearby = 4096;
  const auto here = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  if (begin >= here && end <= here + kNearby) return true;
  const auto page_mask = ~static_cast<uintptr_t>(getpagesize() - 1);
  return Syscall(SYS_madvise, begin & page_mask, end - (begin & page_mask),
                 static_cast<int>(use)) == 0;
}

inline void* ToPointer(uint64_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace rdmashim::shim
