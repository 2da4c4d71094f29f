// RDMASHIM_LOG, which the shim, the broker and the command all read.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace rdmashim {

enum class LogLevel : uint8_t { kError, kWarn, kInfo, kTrace };

inline constexpr const char* kBadLogLevel =
    "RDMASHIM_LOG is not a level; set it to error, warn, info or trace";

// Null or empty means the default.
constexpr std::optional<LogLevel> ParseLogLevel(const char* text) {
  if (text == nullptr || *text == '\0') return LogLevel::kWarn;
  constexpr std::array<std::string_view, 4> kNames = {"error", "warn", "info", "trace"};
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == text) return static_cast<LogLevel>(i);
  }
  return std::nullopt;
}

}  // namespace rdmashim
