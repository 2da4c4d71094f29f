#pragma once

#include <cstdint>

namespace rdmashim::broker {

// A region, as the kernel reports it.
struct Extent {
  bool operator==(const Extent&) const = default;

  // Whether it touches one page more than its length needs. The kernel makes sure that the I/O
  // address has the same offset in its page as the start has.
  [[nodiscard]] bool Straddles() const;

  uint64_t length = 0;
  uint64_t iova = 0;
};

}  // namespace rdmashim::broker
