// The few parts of the NVIDIA driver's ABI that rdmashim itself reads or writes.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <cstdint>

namespace rdmashim::nvidia {

inline constexpr unsigned kNvidiaMajor = 195;
inline constexpr unsigned kModesetMinor = 254;
inline constexpr unsigned kControlMinor = 255;

// What the driver writes into `status`. The ioctl itself then returns 0.
inline constexpr uint32_t kInvalidArgument = 0x1f;
inline constexpr uint32_t kInvalidClass = 0x22;
inline constexpr uint32_t kInvalidClient = 0x23;
inline constexpr uint32_t kNotSupported = 0x56;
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

// NV2080_CTRL_CMD_GPU_GET_INFO_V2 takes a count, and then these.
inline constexpr uint32_t kGpuGetInfo = 0x20800102;
struct GpuInfo {
  uint32_t index;  // the low 24 bits
  uint32_t data;
};
inline constexpr uint32_t kDmabufCapability = 0x3d;

}  // namespace rdmashim::nvidia
