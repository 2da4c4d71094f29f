// The broker's own stderr. A message about a call from the shim goes to that caller instead.
#pragma once

#include <unistd.h>

#include <string_view>

#include "base/log_level.h"

namespace rdmashim {

void SetLogLevel(LogLevel level);

// Writes "rdmashim: ", the message and a newline in one piece.
void Log(LogLevel level, std::string_view message, int fd = STDERR_FILENO);

}  // namespace rdmashim
