// The calling thread's capabilities. Allocates nothing.
#pragma once

#include <linux/capability.h>

#include <cstdint>

namespace rdmashim {

constexpr uint64_t CapabilityBit(int capability) { return uint64_t{1} << capability; }

// Each of these is a way to a device, or into the broker, that passes no filter.
inline constexpr uint64_t kForbiddenCapabilities =
    CapabilityBit(CAP_SYS_ADMIN) | CapabilityBit(CAP_SYS_PTRACE) | CapabilityBit(CAP_MKNOD) |
    CapabilityBit(CAP_SYS_RAWIO) | CapabilityBit(CAP_SYS_MODULE);

uint64_t EffectiveCapabilities() noexcept;

// Takes them out of every set of this thread. With no_new_privs, exec does not bring them back.
bool DropCapabilities(uint64_t capabilities);

}  // namespace rdmashim
