// Telling an NVIDIA escape by its request. Allocates nothing.
#pragma once

#include <cstdint>

#include "nvidia/abi.h"
#include "nvidia/ioctl_table.h"

namespace rdmashim::nvidia {

// Another driver's ioctl may have the same number and size.
constexpr const Escape* FindEscape(uint32_t request) {
  for (const Escape& escape : kEscapes) {
    if (escape.request() == (request & Escape::kMask)) return &escape;
  }
  return nullptr;
}

// By the low byte of a request: a quick test for the wrapper of every ioctl.
inline constexpr std::array<bool, 256> kMayHaveSubcommand = [] {
  std::array<bool, 256> numbers{};
  for (const Escape& escape : kEscapes)
    numbers[escape.number] = escape.subcommand != Subcommand::kNone;
  return numbers;
}();

// What the driver says of a class, a control or an export that it does not have.
constexpr uint32_t RefusalStatus(Subcommand subcommand) {
  return subcommand == Subcommand::kClass ? kInvalidClass : kNotSupported;
}

}  // namespace rdmashim::nvidia
