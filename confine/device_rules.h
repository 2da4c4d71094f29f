// What the node's device program makes of each character device number.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

#include "host/device_numbers.h"
#include "host/nodes.h"

namespace rdmashim::confine {

// The drivers whose nodes a job opens itself, if its policy allows. Each of host::kOtherDrivers has
// the bit of its index.
using DirectDrivers = uint32_t;
inline constexpr DirectDrivers kStorageDriver = 1U << host::kOtherDrivers.size();
inline constexpr DirectDrivers kGdrcopyDriver = kStorageDriver << 1;

// The numbers after the span before, up to and with `last`.
struct NumberSpan {
  // A driver that rdmashim does not guard has them.
  static constexpr DirectDrivers kUnrelated = INT32_MAX;
  // Only a broker opens them, or they are vacant and may become such.
  static constexpr DirectDrivers kShut = 0;

  static constexpr int kMinorBits = 20;
  static uint32_t KeyOf(dev_t number) { return major(number) << kMinorBits | minor(number); }

  uint32_t last;         // as KeyOf gives it
  DirectDrivers driver;  // one bit, or one of the two above
};

// In order, and covering every number.
std::vector<NumberSpan> ClassifyNumbers(const host::DeviceNumbers& numbers);

}  // namespace rdmashim::confine
