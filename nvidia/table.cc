#include "nvidia/table.h"

#include <algorithm>
#include <bit>
#include <span>

#include "nvidia/class_table.h"
#include "nvidia/control_table.h"
#include "nvidia/ioctl_table.h"

namespace rdmashim::nvidia {
namespace {

static_assert(std::ranges::is_sorted(kClasses, {}, &Row::number) &&
              std::ranges::is_sorted(kControls, {}, &Row::number) &&
              std::ranges::is_sorted(kUvmRequests, {}, &Row::number));

const Row* Find(std::span<const Row> table, uint32_t number, unsigned driver) {
  for (const Row& row : std::ranges::equal_range(table, number, {}, &Row::number)) {
    if (row.since <= driver && driver < row.until) return &row;
  }
  return nullptr;
}

// Two families that the driver hands to the GPU's firmware unread, and whose numbers are not
// published. It keeps the privileged ones for CAP_SYS_ADMIN, which no sandbox has.
const Row* FindFirmwareControl(uint32_t number) {
  static constexpr Row kLegacy = {0, "GSS_LEGACY", kAny};
  static constexpr Row kBinaryApi = {0, "NV2081_BINAPI", kAny};
  if ((number & 0x8000) != 0) return &kLegacy;
  return number >> 16 == 0x2081 ? &kBinaryApi : nullptr;
}

}  // namespace

const Row* FindSubcommand(Subcommand subcommand, uint32_t number, unsigned driver) {
  if (subcommand == Subcommand::kClass) return Find(kClasses, number, driver);
  if (subcommand == Subcommand::kHeapFunction) return Find(kHeapFunctions, number, driver);
  const Row* row = Find(kControls, number, driver);
  return row != nullptr ? row : FindFirmwareControl(number);
}

const Row* FindUvmRequest(uint32_t request, unsigned driver) {
  return Find(kUvmRequests, request, driver);
}

const Escape* FindEscapeOfOtherSize(uint32_t request) {
  const uint32_t number = request & 0xff;
  if (request == number ||
      std::ranges::count(kTrappedAtAnySize, number, &RequestPattern::value) == 0) {
    return nullptr;
  }
  return std::ranges::find(kEscapes, number, &Escape::number);
}

std::vector<RequestPattern> TrappedRequests(uint32_t capabilities, unsigned driver) {
  std::vector<RequestPattern> patterns;
  for (const Escape& escape : kEscapes) {
    const bool allowed = escape.capabilities == kAny || (escape.capabilities & capabilities) != 0;
    if (!allowed || escape.subcommand != Subcommand::kNone) {
      patterns.push_back({escape.request(), Escape::kMask});
    }
  }
  // Each run of numbers takes a few aligned blocks.
  const auto trapped = [&](uint32_t request) {
    const Row* row = FindUvmRequest(request, driver);
    return request <= kLastUvmRequest &&
           (row == nullptr || (row->capabilities & capabilities) == 0);
  };
  for (uint32_t first = kFirstUvmRequest; first <= kLastUvmRequest;) {
    uint32_t run = 0;
    while (trapped(first + run)) ++run;
    const uint32_t block = std::min(std::bit_floor(run), uint32_t{1} << std::countr_zero(first));
    if (block != 0) patterns.push_back({first, ~(block - 1)});
    first += std::max(block, 1U);
  }
  return patterns;
}

}  // namespace rdmashim::nvidia
