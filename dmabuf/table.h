// Look-ups in the NVIDIA tables, for one driver branch.
#pragma once

#include <cstdint>
#include <vector>

#include "dmabuf/rows.h"

namespace rdmashim::dmabuf {

// Null if the tables lack it.
const Row* FindInner(Inner inner, uint32_t number, unsigned driver);
const Row* FindUvmRequest(uint32_t request, unsigned driver);

// The ioctl requests r for which (r & mask) == value.
struct RequestPattern {
  uint32_t value;
  uint32_t mask;
};

// The ioctls that the broker must see: all but those that one of `capabilities` allows by their
// number alone.
std::vector<RequestPattern> TrappedRequests(uint32_t capabilities, unsigned driver);

}  // namespace rdmashim::dmabuf
