// What gpu.strict must know of a row beyond its number. Allocates nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "nvidia/abi.h"
#include "nvidia/rows.h"

namespace rdmashim::nvidia {

// A pointer to a list, inside a control's parameters. Only the shim reads these rows, so one that
// is wrong or missing makes a control fail, and weakens no check.
struct ListField {
  uint32_t control;
  uint16_t offset;
  uint16_t count_offset;
  uint16_t entry_bytes;
  bool square = false;  // the count is that of a matrix's rows
};

inline constexpr auto kListFields = std::to_array<ListField>({
    {0x00000101, 8, 0, 1},            // NV0000_SYSTEM_GET_BUILD_VERSION
    {0x00000101, 16, 0, 1},           // its second list
    {0x00000101, 24, 0, 1},           // its third
    {0x00000127, 160, 128, 4, true},  // NV0000_SYSTEM_GET_P2P_CAPS
    {0x00000127, 168, 128, 4, true},  // its second list
    {0x00410110, 8, 0, 8},            // NV0041_GET_SURFACE_INFO
    {0x00800201, 8, 0, 4},            // NV0080_GPU_GET_CLASSLIST
    {0x00801102, 8, 0, 1},            // NV0080_GR_GET_CAPS
    {0x00801104, 8, 0, 8},            // NV0080_GR_GET_INFO
    {0x00801301, 8, 0, 1},            // NV0080_FB_GET_CAPS
    {0x00801401, 8, 0, 1},            // NV0080_HOST_GET_CAPS
    {0x00801701, 8, 0, 1},            // NV0080_FIFO_GET_CAPS
    {0x0080170d, 8, 0, 4},            // NV0080_FIFO_GET_CHANNELLIST
    {0x0080170d, 16, 0, 4},           // its second list
    {0x00801b01, 8, 0, 1},            // NV0080_MSENC_GET_CAPS
    {0x00801c01, 8, 0, 1},            // NV0080_BSP_GET_CAPS
    {0x20800101, 8, 0, 8},            // NV2080_GPU_GET_INFO
    {0x20800122, 24, 20, 32},         // NV2080_GPU_EXEC_REG_OPS
    {0x20800123, 8, 0, 4},            // NV2080_GPU_GET_ENGINES
    {0x2080016e, 8, 0, 32},           // NV2080_GPU_GET_NVENC_SW_SESSION_INFO
    {0x20800802, 8, 0, 8},            // NV2080_BIOS_GET_INFO
    {0x20801201, 8, 0, 8},            // NV2080_GR_GET_INFO
    {0x20801301, 8, 0, 8},            // NV2080_FB_GET_INFO
    {0x20801802, 8, 0, 8},            // NV2080_BUS_GET_INFO
    {0x20802a01, 8, 4, 1},            // NV2080_CE_GET_CAPS
    {0x83de0315, 16, 4, 1},           // NV83DE_DEBUG_READ_MEMORY
});

// An fd inside a control's parameters. Likewise only the shim reads these.
struct FdField {
  uint32_t control;
  uint16_t offset;
};

inline constexpr auto kFdFields = std::to_array<FdField>({
    {0x00000d08, 0},     // NV0000_CLIENT_SUBSCRIBE_TO_IMEX_CHANNEL
    {0x00003d05, 16},    // NV0000_OS_UNIX_EXPORT_OBJECT_TO_FD
    {0x00003d06, 0},     // NV0000_OS_UNIX_IMPORT_OBJECT_FROM_FD
    {0x00003d08, 0},     // NV0000_OS_UNIX_GET_EXPORT_OBJECT_INFO
    {0x00003d0b, 0},     // NV0000_OS_UNIX_EXPORT_OBJECTS_TO_FD
    {0x00003d0c, 0},     // NV0000_OS_UNIX_IMPORT_OBJECTS_FROM_FD
    {0x00003d0e, 0},     // NV0000_OS_UNIX_MEMACCT_GET_LIMITS, whose fd is a cgroup's
    {0x00e00101, 1040},  // NV00E0_EXPORT_MEM
    {0x00fd0104, 8},     // NV00FD_ATTACH_GPU
});

// No class has larger parameters. The driver goes by the class, and not by a size in the call.
inline constexpr uint32_t kMostClassParameterBytes = 2048;

// These answer with pids of the calling process's namespace.
inline constexpr auto kControlsWithPids =
    std::to_array<uint32_t>({0x00000b03, 0x00000b04, 0x2080018d, 0x2080018e, 0x20802096});

// An allocation that takes something from the calling process, and so must run there. The driver
// cannot write its status to a sealed argument, so a failure gets that of its likeliest cause.
struct InCaller {
  Subcommand subcommand;
  uint32_t number;
  uint32_t failure;
};

inline constexpr auto kInCaller = [] {
  using enum Subcommand;
  return std::to_array<InCaller>({
      // These record the pid.
      {kClass, 0x0000, kInsufficientResources},
      {kClass, 0x0001, kInsufficientResources},
      {kClass, 0x0041, kInsufficientResources},
      {kClass, 0x503c, kInsufficientResources},
      // These pin the process's pages, bind its address space, or map into it.
      {kClass, 0x003e, kNoMemory},
      {kClass, 0x0071, kNoMemory},
      {kHeapFunction, 27, kNoMemory},
      {kClass, 0x90cd, kNoMemory},
      {kClass, 0x90f1, kNoMemory},
      // These look in its fd table, for a GPU or a capability.
      {kClass, 0x0080, kInsufficientPermissions},
      {kClass, 0x00f1, kInsufficientPermissions},
      {kClass, 0xc637, kInsufficientPermissions},
      {kClass, 0xc638, kInsufficientPermissions},
      {kClass, 0xc640, kInsufficientPermissions},
      // These profilers go by its CAP_PERFMON.
      {kClass, 0xb1cc, kInsufficientPermissions},
      {kClass, 0xb2cc, kInsufficientPermissions},
  });
}();

// A class that the tables lack may take anything from the calling process.
inline constexpr InCaller kExtraClass = {Subcommand::kClass, UINT32_MAX, kInvalidClass};

constexpr const InCaller* FindInCaller(Subcommand subcommand, uint32_t number) {
  const auto* row = std::ranges::find_if(kInCaller, [&](const InCaller& one) {
    return one.subcommand == subcommand && one.number == number;
  });
  return row == kInCaller.end() ? nullptr : row;
}

// RM_ALLOC_MEMORY may map into the caller, and answers with an address in its argument. So it can
// neither run elsewhere nor be sealed. It serves only ten classes of memory, which bounds a race.
constexpr bool StaysUnsealed(const Escape& escape) { return escape.number == 0x27; }

}  // namespace rdmashim::nvidia
