// Look-ups in the NVIDIA tables, for one driver branch.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "nvidia/rows.h"

namespace rdmashim::nvidia {

// Null if the tables lack it.
const Row* FindSubcommand(Subcommand subcommand, uint32_t number, unsigned driver);
const Row* FindUvmRequest(uint32_t request, unsigned driver);

// The ioctl requests r for which (r & mask) == value.
struct RequestPattern {
  uint32_t value;
  uint32_t mask;
};

// The ioctls that the broker must see: all but those that one of `capabilities` allows by their
// number alone.
std::vector<RequestPattern> TrappedRequests(uint32_t capabilities, unsigned driver);

// The export has changed its size before. So under a driver whose headers have not been checked, it
// and XFER, which could carry it, are trapped at any size.
inline constexpr auto kTrappedAtAnySize =
    std::to_array<RequestPattern>({{0xd3, 0xff}, {0xd9, 0xff}});
// A row with the number of such a request; null for any other, and for UVM's.
const Escape* FindEscapeOfOtherSize(uint32_t request);

}  // namespace rdmashim::nvidia
