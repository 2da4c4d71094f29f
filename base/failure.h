#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "base/log.h"
#include "protocol/handshake.h"

namespace rdmashim::cli {

// Says why, unless the message is empty, and returns the exit status.
inline int Fail(std::string_view message) {
  if (!message.empty()) broker::Log(protocol::LogLevel::kError, message);
  return protocol::kFailureStatus;
}

inline int Fail(const absl::Status& status) { return Fail(std::string(status.message())); }

}  // namespace rdmashim::cli
