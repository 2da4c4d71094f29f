// Tells, with no system call, whether a file name could be that of something hidden.
//
// Every way into a hidden folder passes an entry that is itself hidden. So a path with no such name
// in it is none of ours, whatever folder it is relative to, and the shim need not track the working
// folder or any fd. Names are compared by shape: "rxe1" stands for "rxe" and any number.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace rdmashim::sysfs {

// All zeros is the empty filter.
class NameFilter {
 public:
  // Stand for every device number ("231:192") and for every PCI address.
  static constexpr std::string_view kDeviceNumber = "0:0";

  constexpr void Add(std::string_view name) {
    if (name.empty() || Matches(name)) return;
    const bool address = IsAddress(name);
    for (const char first : address ? kHexDigits : name.substr(0, 1)) {
      for (const char second : address ? kAddressLetters : name.substr(1, 1)) {
        SetStart(first, second);
      }
    }
    // A number may be longer or shorter, so whatever follows it can come second.
    if (name.size() == 1 || IsDigit(name[0])) {
      for (int second = 0; second < 256; ++second) SetStart(name[0], static_cast<char>(second));
    }
    if (count_ < shapes_.size()) shapes_[count_] = ShapeOf(name);
    ++count_;
  }

  // The quick test, on a name's first two bytes.
  [[nodiscard]] constexpr bool MayStart(char first, char second) const {
    const unsigned bit = StartBit(first, second);
    return (starts_[bit / 64] >> bit % 64 & 1) != 0;
  }

  [[nodiscard]] constexpr bool Matches(std::string_view name) const {
    if (name.empty() || !MayStart(name[0], name.size() > 1 ? name[1] : '\0')) return false;
    if (count_ > shapes_.size()) return true;  // too many to tell apart, which is only slower
    const auto* const end = shapes_.begin() + count_;
    return std::find(shapes_.begin(), end, ShapeOf(name)) != end;
  }

 private:
  static constexpr std::string_view kHexDigits = "0abcdef";
  static constexpr std::string_view kAddressLetters = "0abcdef:";

  static constexpr bool IsDigit(char letter) { return letter >= '0' && letter <= '9'; }

  static constexpr bool IsAddress(std::string_view name) {
    return name.find_first_not_of("0123456789abcdef:.") == std::string_view::npos &&
           name.find(':') != std::string_view::npos;
  }

  static constexpr unsigned StartBit(char first, char second) {
    const auto fold = [](char letter) { return IsDigit(letter) ? '0' : letter & 0x3f; };
    return static_cast<unsigned>(fold(first) << 6 | fold(second));
  }

  constexpr void SetStart(char first, char second) {
    const unsigned bit = StartBit(first, second);
    starts_[bit / 64] |= uint64_t{1} << bit % 64;
  }

  // FNV-1a, with each run of digits as one.
  static constexpr uint32_t ShapeOf(std::string_view name) {
    if (IsAddress(name)) return static_cast<uint32_t>(std::ranges::count(name, ':'));
    uint32_t hash = 0x811c9dc5;
    bool in_number = false;
    for (const char letter : name) {
      if (!in_number || !IsDigit(letter)) {
        hash = (hash ^ static_cast<unsigned char>(IsDigit(letter) ? '0' : letter)) * 0x01000193;
      }
      in_number = IsDigit(letter);
    }
    return hash;
  }

  std::array<uint64_t, 64> starts_{};
  std::array<uint32_t, 255> shapes_{};
  uint32_t count_ = 0;
};

}  // namespace rdmashim::sysfs
