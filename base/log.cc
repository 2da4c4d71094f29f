#include "base/log.h"

#include <atomic>
#include <string>

namespace rdmashim {
namespace {

std::atomic<LogLevel> threshold = LogLevel::kWarn;

}  // namespace

void SetLogLevel(LogLevel level) { threshold = level; }

void Log(LogLevel level, std::string_view message, int fd) {
  if (level > threshold) return;
  const std::string line = "rdmashim: " + std::string(message) + "\n";
  [[maybe_unused]] const ssize_t written = write(fd, line.data(), line.size());
}

}  // namespace rdmashim
