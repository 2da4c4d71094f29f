// Which character device numbers the kernel has handed out. A driver that loads later gets one of
// the rest, and nothing says beforehand which.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

namespace rdmashim::host {

inline constexpr unsigned kMiscMajor = 10;
inline constexpr unsigned kLastMinor = (1U << 20) - 1;

// From and to. See find_dynamic_major in the kernel's char_dev.c, and misc_minor_alloc in misc.c.
using NumberRange = std::pair<unsigned, unsigned>;
inline constexpr std::array<NumberRange, 2> kDynamicMajors = {{{234, 254}, {384, 511}}};
inline constexpr std::array<NumberRange, 2> kDynamicMiscMinors = {{{0, 127}, {256, kLastMinor}}};

struct DeviceNumbers {
  // A file that cannot be read leaves all its numbers vacant.
  static DeviceNumbers Read();
  // From the texts of /proc/devices and /proc/misc.
  static DeviceNumbers Parse(std::string devices, const std::string& misc);

  // Whether a driver that loads later could get it.
  [[nodiscard]] bool IsVacant(dev_t number) const;
  // The same for any of the numbers that a device cgroup's rule covers. A negative minor is all.
  [[nodiscard]] bool AnyIsVacant(int64_t major_number, int64_t minor_number) const;

  auto operator<=>(const DeviceNumbers&) const = default;

  std::string devices;  // the text of /proc/devices
  std::set<unsigned> majors{};
  std::set<unsigned> misc_minors{};
  std::optional<dev_t> cm_node{};
};

}  // namespace rdmashim::host
