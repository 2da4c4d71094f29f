// Lines on the program's stderr.
#pragma once

#include <string_view>

#include "base/log_level.h"
#include "libshim/result.h"
#include "protocol/mailbox.h"
#include "verbs/request.h"

namespace rdmashim::shim {

// Writes "rdmashim: ", the message and a newline in one piece.
void Report(LogLevel level, std::string_view message);

// Reports a write that is no command, the first time only, and returns its result.
Result ReportBadWrite(const verbs::DecodeError& error);

// At the trace level, shows a command, its result, and how many trips to the broker it took. It
// takes the edits that the broker has left in the slot.
void Trace(int fd, const verbs::Request& request, Result result, protocol::Slot& mailbox,
           unsigned trips);

}  // namespace rdmashim::shim
