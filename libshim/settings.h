// What the constructor learnt from the environment. Constant afterwards.
#pragma once

#include "base/log_level.h"

namespace rdmashim::shim {

struct Settings {
  protocol::LogLevel level = protocol::LogLevel::kWarn;
  bool early_check = true;

  [[nodiscard]] bool tracing() const { return level == protocol::LogLevel::kTrace; }
};

inline constinit Settings settings;

}  // namespace rdmashim::shim
