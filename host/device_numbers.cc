#include "host/device_numbers.h"

#include <sys/sysmacros.h>

#include <algorithm>

#include "base/files.h"

namespace rdmashim::host {
namespace {

bool IsInRanges(const std::array<NumberRange, 2>& ranges, unsigned number) {
  return std::ranges::any_of(ranges, [number](const NumberRange& range) {
    return range.first <= number && number <= range.second;
  });
}

}  // namespace

DeviceNumbers DeviceNumbers::Read() {
  return Parse(ReadWholeFile("/proc/devices").value_or(""),
               ReadWholeFile("/proc/misc").value_or(""));
}

DeviceNumbers DeviceNumbers::Parse(std::string devices, const std::string& misc) {
  DeviceNumbers numbers = {std::move(devices)};
  for (const auto& [number, name] : ParseDeviceList(numbers.devices)) numbers.majors.insert(number);
  for (const auto& [number, name] : ParseDeviceList(misc)) {
    numbers.misc_minors.insert(number);
    if (name == "rdma_cm") numbers.cm_node = makedev(kMiscMajor, number);
  }
  return numbers;
}

bool DeviceNumbers::IsVacant(dev_t number) const {
  return major(number) == kMiscMajor
             ? IsInRanges(kDynamicMiscMinors, minor(number)) && !misc_minors.contains(minor(number))
             : IsInRanges(kDynamicMajors, major(number)) && !majors.contains(major(number));
}

bool DeviceNumbers::AnyIsVacant(int64_t major_number, int64_t minor_number) const {
  // No host has so many misc devices that the last minor is taken.
  return IsVacant(makedev(static_cast<unsigned>(major_number),
                          minor_number < 0 ? kLastMinor : static_cast<unsigned>(minor_number)));
}

}  // namespace rdmashim::host
