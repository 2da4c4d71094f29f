// What the constructor learnt from the environment. Constant afterwards.
#pragma once

#include "base/log_level.h"

namespace rdmashim::shim {

struct Settings {
  LogLevel level = LogLevel::kWarn;
  bool early_check = true;
  bool stands_by = false;  // an earlier copy of the shim serves this process

  [[nodiscard]] bool tracing() const { return level == LogLevel::kTrace; }
};

inline constinit Settings settings;

}  // namespace rdmashim::shim
