#include "base/log.h"

#include <unistd.h>

#include <atomic>
#include <string>

namespace rdmashim::broker {
namespace {

std::atomic<protocol::LogLevel> threshold = protocol::LogLevel::kWarn;

}  // namespace

void SetLogLevel(protocol::LogLevel level) { threshold = level; }

void Log(protocol::LogLevel level, std::string_view message) {
  if (level > threshold) return;
  const std::string line = "rdmashim: " + std::string(message) + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace rdmashim::broker
