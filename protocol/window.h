// The sealed window: where a vetted request waits for the kernel to read it.
//
//   kWindowBase                                                        kWindowEnd
//   | slot 0: sealed | tail | slot 1: sealed | tail | ...              |
//
// A sealed part maps a memfd that the broker alone can write. A tail is the program's own page. A
// request straddles the two, because the kernel writes into its output attributes.
//
// The window lies below every executable. So its slots are the first lines of /proc/PID/maps, and
// one masked comparison lets seccomp refuse whatever could unmap or replace them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rdmashim::protocol {

#if defined(__x86_64__)
inline constexpr size_t kGranule = 4096;
inline constexpr uintptr_t kWindowEnd = 0x200000;  // lld's base for a fixed-address executable
#else
inline constexpr size_t kGranule = 65536;  // the largest page that arm64 kernels use
inline constexpr uintptr_t kWindowEnd = 0x400000;
#endif
static_assert((kWindowEnd & (kWindowEnd - 1)) == 0, "the filter tests for the window with a mask");

inline constexpr uintptr_t kWindowBase = 0x10000;  // the usual vm.mmap_min_addr

// Room for the kernel's largest payload (65,535 bytes), a page of attributes and a page to spare.
inline constexpr size_t kRequestBytes = size_t{72} * 1024;

inline constexpr size_t kSealedBytes = (kRequestBytes + kGranule - 1) / kGranule * kGranule;
inline constexpr size_t kSlotStride = kSealedBytes + kGranule;

// How many commands one process can have under way. A further one waits for a slot.
inline constexpr size_t kSlots = (kWindowEnd - kWindowBase) / kSlotStride;

constexpr uintptr_t SealedAddress(size_t slot) { return kWindowBase + slot * kSlotStride; }
constexpr uintptr_t TailAddress(size_t slot) { return SealedAddress(slot) + kSealedBytes; }

}  // namespace rdmashim::protocol
