// The ioctls of the NVIDIA nodes: escapes, and the requests of nvidia-uvm.
#pragma once

#include <array>

#include "nvidia/rows.h"

namespace rdmashim::nvidia {

// Every number and size that a known driver serves, but for CARD_INFO and ATTACH_GPUS_TO_FD, which
// take lists and are always allowed. The driver itself refuses the rest.
inline constexpr auto kEscapes = std::to_array<Escape>({
    {0x27, 56, "RM_ALLOC_MEMORY", kAny, Subcommand::kClass, 12, 40},
    {0x28, 20, "RM_ALLOC_OBJECT", kAny, Subcommand::kClass, 12, 16},
    {0x29, 16, "RM_FREE", kAny},
    {0x2a, 32, "RM_CONTROL", kAny, Subcommand::kControl, 8, 28},
    {0x2b, 32, "RM_ALLOC", kAny, Subcommand::kClass, 12, 28},
    {0x2b, 48, "RM_ALLOC", kAny, Subcommand::kClass, 12, 40},
    {0x34, 28, "RM_DUP_OBJECT", kAny},
    {0x35, 24, "RM_SHARE", kAny},
    {0x39, 32, "RM_I2C_ACCESS", kNever},
    {0x41, 56, "RM_IDLE_CHANNELS", kGraphics},
    {0x4a, 184, "RM_VID_HEAP_CONTROL", kAny, Subcommand::kHeapFunction, 8, 20},
    {0x4d, 72, "RM_ACCESS_REGISTRY", kNever},
    {0x4e, 56, "RM_MAP_MEMORY", kAny},
    {0x4f, 32, "RM_UNMAP_MEMORY", kAny},
    {0x52, 16, "RM_GET_EVENT_DATA", kAny},
    {0x54, 56, "RM_ALLOC_CONTEXT_DMA2", kGraphics | kVideo, Subcommand::kClass, 12, 48},
    {0x57, 56, "RM_MAP_MEMORY_DMA", kGraphics | kVideo},
    {0x57, 64, "RM_MAP_MEMORY_DMA", kGraphics | kVideo},  // from 580
    {0x58, 40, "RM_UNMAP_MEMORY_DMA", kGraphics | kVideo},
    {0x58, 48, "RM_UNMAP_MEMORY_DMA", kGraphics | kVideo},  // from 550
    {0x59, 16, "RM_BIND_CONTEXT_DMA", kGraphics | kVideo},
    {0x5e, 40, "RM_UPDATE_DEVICE_MAPPING_INFO", kAny},
    // For these three the driver demands CAP_SYS_ADMIN.
    {0x5f, 15412, "RM_NVLOG_CTRL", kAny},           // in 535
    {0x5f, 4024, "RM_LOCKLESS_DIAGNOSTIC", kAny},   // from 545
    {0x5f, 15412, "RM_LOCKLESS_DIAGNOSTIC", kAny},  // from 570, and in later releases of 550
    {0xc9, 4, "REGISTER_FD", kAny},
    {0xce, 16, "ALLOC_OS_EVENT", kAny},
    {0xcf, 16, "FREE_OS_EVENT", kAny},
    {0xd1, 12, "STATUS_CODE", kAny},
    {0xd2, 72, "CHECK_VERSION_STR", kAny},
    {0xd3, 16, "IOCTL_XFER_CMD", kNever},  // carries any other, out of the filter's sight
    {0xd5, 8, "QUERY_DEVICE_INTR", kAny},
    {0xd6, 8, "SYS_PARAMS", kAny},
    {0xd7, 560, "NUMA_INFO", kAny},
    {0xd8, 4, "SET_NUMA_STATUS", kAny},  // needs CAP_SYS_ADMIN, and TUNSETVNETHDRSZ looks the same
    {0xd9, 2600, "EXPORT_TO_DMABUF_FD", kAny, Subcommand::kExport, 0, 2592},
    {0xd9, 2608, "EXPORT_TO_DMABUF_FD", kAny, Subcommand::kExport, 0, 2600},  // from 570
    {0xda, 8, "WAIT_OPEN_COMPLETE", kAny},
});

// What VID_HEAP_CONTROL may do. They match the classes for video memory and for pinned pages.
inline constexpr auto kHeapFunctions = std::to_array<Row>({
    {2, "ALLOC_SIZE", kAny},
    {3, "FREE", kAny},
    {27, "ALLOC_OS_DESCRIPTOR", kAny},
});

// Plain numbers, with no size or magic. Below the first are FIBMAP and FIGETBSZ, which the driver
// never serves; above the last, only INITIALIZE, DEINITIALIZE and the tests of a debug build.
inline constexpr uint32_t kFirstUvmRequest = 3;
inline constexpr uint32_t kLastUvmRequest = 255;

inline constexpr auto kUvmRequests = std::to_array<Row>({
    {23, "UVM_CREATE_RANGE_GROUP", kBasic, 0, 610},
    {24, "UVM_DESTROY_RANGE_GROUP", kBasic, 0, 610},
    {25, "UVM_REGISTER_GPU_VASPACE", kBasic},
    {26, "UVM_UNREGISTER_GPU_VASPACE", kBasic},
    {27, "UVM_REGISTER_CHANNEL", kBasic},
    {28, "UVM_UNREGISTER_CHANNEL", kBasic},
    {29, "UVM_ENABLE_PEER_ACCESS", kBasic},
    {30, "UVM_DISABLE_PEER_ACCESS", kBasic},
    {31, "UVM_SET_RANGE_GROUP", kBasic, 0, 610},
    {33, "UVM_MAP_EXTERNAL_ALLOCATION", kBasic},
    {34, "UVM_FREE", kBasic},
    {37, "UVM_REGISTER_GPU", kBasic},
    {38, "UVM_UNREGISTER_GPU", kBasic},
    {39, "UVM_PAGEABLE_MEM_ACCESS", kBasic},
    {40, "UVM_PREVENT_MIGRATION_RANGE_GROUPS", kCompute},
    {41, "UVM_ALLOW_MIGRATION_RANGE_GROUPS", kCompute},
    {42, "UVM_SET_PREFERRED_LOCATION", kBasic},
    {43, "UVM_UNSET_PREFERRED_LOCATION", kBasic},
    {44, "UVM_ENABLE_READ_DUPLICATION", kBasic},
    {45, "UVM_DISABLE_READ_DUPLICATION", kBasic},
    {46, "UVM_SET_ACCESSED_BY", kBasic},
    {47, "UVM_UNSET_ACCESSED_BY", kBasic},
    {51, "UVM_MIGRATE", kBasic},
    {53, "UVM_MIGRATE_RANGE_GROUP", kBasic, 0, 610},
    {56, "UVM_TOOLS_INIT_EVENT_TRACKER", kProfiling},
    {57, "UVM_TOOLS_SET_NOTIFICATION_THRESHOLD", kProfiling},
    {58, "UVM_TOOLS_EVENT_QUEUE_ENABLE_EVENTS", kProfiling},
    {59, "UVM_TOOLS_EVENT_QUEUE_DISABLE_EVENTS", kProfiling},
    {60, "UVM_TOOLS_ENABLE_COUNTERS", kProfiling},
    {61, "UVM_TOOLS_DISABLE_COUNTERS", kProfiling},
    {62, "UVM_TOOLS_READ_PROCESS_MEMORY", kCompute | kProfiling},
    {63, "UVM_TOOLS_WRITE_PROCESS_MEMORY", kCompute | kProfiling},
    {64, "UVM_TOOLS_GET_PROCESSOR_UUID_TABLE", kProfiling},
    {65, "UVM_MAP_DYNAMIC_PARALLELISM_REGION", kBasic},
    {66, "UVM_UNMAP_EXTERNAL", kBasic},
    {67, "UVM_TOOLS_FLUSH_EVENTS", kProfiling},
    {68, "UVM_ALLOC_SEMAPHORE_POOL", kBasic},
    {69, "UVM_CLEAN_UP_ZOMBIE_RESOURCES", kCompute},
    {70, "UVM_PAGEABLE_MEM_ACCESS_ON_GPU", kCompute | kVideo},
    {71, "UVM_POPULATE_PAGEABLE", kCompute},
    {72, "UVM_VALIDATE_VA_RANGE", kBasic},
    {73, "UVM_CREATE_EXTERNAL_RANGE", kBasic},
    {74, "UVM_MAP_EXTERNAL_SPARSE", kCompute},
    {75, "UVM_MM_INITIALIZE", kBasic},
    {76, "UVM_TOOLS_INIT_EVENT_TRACKER_V2", kProfiling},
    {77, "UVM_TOOLS_GET_PROCESSOR_UUID_TABLE_V2", kProfiling},
    {78, "UVM_ALLOC_DEVICE_P2P", kCompute, 565},
    {80, "UVM_DISCARD", kCompute, 580},
});

}  // namespace rdmashim::nvidia
