// What a process is given to confine itself with. control/wire.h has the exchange.
#pragma once

#include <linux/filter.h>

#include <array>
#include <cstdint>
#include <span>

#include "base/fields.h"

namespace rdmashim::protocol {

// Where a container finds the shim. /dev is the runtime's own tmpfs, so the image is not touched.
inline constexpr const char* kShimInContainer = "/dev/rdmashim/librdmashim.so";

// The device numbers n for which (n & mask) == value.
struct NodePattern {
  uint64_t value;
  uint64_t mask;

  [[nodiscard]] constexpr bool Matches(uint64_t number) const { return (number & mask) == value; }

  RDMASHIM_FIELDS(value, mask)
};

struct Confinement {
  static constexpr size_t kMostPatterns = 32;

  [[nodiscard]] std::span<const NodePattern> Guarded() const { return {guarded.data(), patterns}; }

  uint16_t instructions;
  uint16_t patterns;
  bool landlock;
  bool observes;  // nothing is refused, so no fault of rdmashim's may stop the process either
  std::array<NodePattern, kMostPatterns> guarded;  // inherited fds of these nodes are closed
  std::array<sock_filter, 512> filter;
};

}  // namespace rdmashim::protocol
