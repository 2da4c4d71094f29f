// The ABI of NVIDIA's dma-buf export, as far as rdmashim reads it. Allocates nothing.
#pragma once

#include <cstdint>

#include "nvidia/abi.h"

namespace rdmashim::dmabuf {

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

// Whether `client` has the object, and was made on the nvidiactl file that `issue` sends a control
// to. The driver serves a client on no other file, and never answers this control from its cache.
template <typename Issue>
bool HasObject(uint32_t client, uint32_t object, Issue issue) {
  struct {
    uint32_t hObject;
    uint32_t index;
    uint64_t result;
  } question = {object, 2, 0};  // the object's class
  nvidia::Control control = {.hClient = client,
                             .hObject = client,
                             .cmd = 0xd02,  // NV0000_CTRL_CMD_CLIENT_GET_HANDLE_INFO
                             .params = reinterpret_cast<uintptr_t>(&question),
                             .paramsSize = sizeof question,
                             .status = nvidia::kInvalidClient};
  return issue(control) == 0 && control.status == 0;
}

}  // namespace rdmashim::dmabuf
