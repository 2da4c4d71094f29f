// The few parts of the NVIDIA driver's ABI that rdmashim itself reads or writes.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <cstdint>

namespace rdmashim::dmabuf {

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

// How both layouts of nv_ioctl_export_to_dma_buf_fd_t begin.
struct ExportHead {
  int32_t fd;  // -1 makes a dma-buf; another fills more of one
  uint32_t hClient;
  uint32_t totalObjects;
  uint32_t numObjects;
  uint32_t index;
  uint64_t totalSize;
};

// The driver does not bound totalObjects, which sizes an allocation. This is 512 GiB in the
// smallest pieces that CUDA maps.
inline constexpr uint32_t kMostExportedObjects = 1U << 18;

// Whether `client` was made on the nvidiactl file that `issue` sends a control to. The driver
// serves a client on no other file, and never answers this control from its cache.
template <typename Issue>
bool OwnsClient(uint32_t client, Issue issue) {
  struct {
    uint32_t hObject;
    uint32_t index;
    uint64_t result;
  } question = {client, 2, 0};  // the object's class
  Control control = {.hClient = client,
                     .hObject = client,
                     .cmd = 0xd02,  // NV0000_CTRL_CMD_CLIENT_GET_HANDLE_INFO
                     .params = reinterpret_cast<uintptr_t>(&question),
                     .paramsSize = sizeof question,
                     .status = kInvalidClient};
  return issue(control) == 0 && control.status == 0;
}

}  // namespace rdmashim::dmabuf
