#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "base/exit_status.h"
#include "base/log.h"

namespace rdmashim {

// Says why, unless the message is empty, and returns the exit status.
inline int Fail(std::string_view message) {
  if (!message.empty()) Log(LogLevel::kError, message);
  return kFailureStatus;
}

inline int Fail(const absl::Status& status) { return Fail(std::string(status.message())); }

}  // namespace rdmashim
