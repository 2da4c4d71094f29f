// The few parts of the NVIDIA driver's ABI that rdmashim itself reads or writes.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <array>
#include <cstdint>

namespace rdmashim::nvidia {

inline constexpr unsigned kNvidiaMajor = 195;
inline constexpr unsigned kModesetMinor = 254;
inline constexpr unsigned kControlMinor = 255;

// What the driver writes into `status`. The ioctl itself then returns 0.
inline constexpr uint32_t kDuplicateHandle = 0x19;
inline constexpr uint32_t kInsufficientResources = 0x1a;
inline constexpr uint32_t kInsufficientPermissions = 0x1b;
inline constexpr uint32_t kInvalidArgument = 0x1f;
inline constexpr uint32_t kInvalidClass = 0x22;
inline constexpr uint32_t kInvalidClient = 0x23;
inline constexpr uint32_t kNoMemory = 0x51;
inline constexpr uint32_t kNotSupported = 0x56;
inline constexpr uint32_t kObjectNotFound = 0x57;
inline constexpr uint32_t kOperatingSystemError = 0x59;

// As the libraries spell an escape.
constexpr uint32_t EscapeRequest(uint32_t number, uint32_t size) {
  return 0xc0004600 | size << 16 | number;
}

// NVOS54_PARAMETERS.
struct Control {
  uint32_t hClient = 0;
  uint32_t hObject = 0;
  uint32_t cmd = 0;
  uint32_t flags = 0;
  uint64_t params = 0;
  uint32_t paramsSize = 0;
  uint32_t status = 0;
};
inline constexpr uint32_t kControlRequest = EscapeRequest(0x2a, sizeof(Control));
inline constexpr uint32_t kSerialized = 4;  // a flag: the parameters have no fixed layout

// NVOS64_PARAMETERS. The shorter NVOS21_PARAMETERS is the same up to pAllocParms.
struct Allocation {
  uint32_t hRoot;
  uint32_t hObjectParent;
  uint32_t hObjectNew;
  uint32_t hClass;
  uint64_t pAllocParms;
  uint64_t pRightsRequested;
  uint32_t paramsSize;
  uint32_t flags;
  uint32_t status;
};
inline constexpr uint8_t kAllocEscape = 0x2b;
inline constexpr auto kClientClasses = std::to_array<uint32_t>({0x00, 0x01, 0x41});

// In NVOS32_PARAMETERS, for ALLOC_OS_DESCRIPTOR.
inline constexpr uint32_t kHeapHandleOffset = 40;
inline constexpr uint32_t kHeapFlagsOffset = 48;
inline constexpr uint32_t kHeapHandleProvided = 0x4000;

// Another driver can pin GPU memory by its address only while the process has registered it.
inline constexpr uint32_t kRegisterVideoMemory = 0x503c0104;
inline constexpr uint32_t kUnregisterVideoMemory = 0x503c0105;

// NV2080_CTRL_CMD_GPU_GET_INFO_V2 takes a count, and then these.
inline constexpr uint32_t kGpuGetInfo = 0x20800102;
struct GpuInfo {
  uint32_t index;  // the low 24 bits
  uint32_t data;
};
inline constexpr uint32_t kDmabufCapability = 0x3d;

}  // namespace rdmashim::nvidia
