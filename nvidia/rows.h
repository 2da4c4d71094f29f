// The vocabulary of the NVIDIA tables.
#pragma once

#include <cstdint>

namespace rdmashim::nvidia {

// The capabilities of gpu.capabilities. A row is allowed if the policy has any one of its bits.
inline constexpr uint32_t kCompute = 1U << 0;
inline constexpr uint32_t kUtility = 1U << 1;
inline constexpr uint32_t kGraphics = 1U << 2;
inline constexpr uint32_t kVideo = 1U << 3;
inline constexpr uint32_t kProfiling = 1U << 4;
inline constexpr uint32_t kBasic = kCompute | kUtility;
inline constexpr uint32_t kAny = kBasic | kGraphics | kVideo | kProfiling;
inline constexpr uint32_t kNever = 0;

// The driver branches that have rows.
inline constexpr unsigned kOldestDriver = 535;
inline constexpr unsigned kNewestDriver = 620;
// The last that tools/check_nvidia.py has been run on. Later ones' rows are from gVisor's nvproxy.
inline constexpr unsigned kNewestCheckedDriver = 595;

struct Row {
  uint32_t number;
  const char* name;
  uint32_t capabilities;
  unsigned since = 0;           // the first branch that has it
  unsigned until = UINT32_MAX;  // the first that does not
};

// What inside an escape's argument says what it will do.
enum class Subcommand : uint8_t { kNone, kClass, kControl, kHeapFunction, kExport };

// An ioctl on nvidiactl or nvidiaN.
struct Escape {
  // The driver looks at these bits alone, and never at the magic or the direction.
  static constexpr uint32_t kMask = 0x3fff00ff;
  [[nodiscard]] constexpr uint32_t request() const { return uint32_t{size} << 16 | number; }

  uint8_t number;
  uint16_t size;
  const char* name;
  uint32_t capabilities;
  Subcommand subcommand = Subcommand::kNone;
  uint16_t subcommand_offset = 0;
  uint16_t status_offset = 0;
};

}  // namespace rdmashim::nvidia
