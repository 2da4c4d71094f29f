// Tells a job why its connections end. It would otherwise see only flushed work requests, and may
// exit or hang without another command to carry a line.
#pragma once

#include <string>

#include "broker/session/sessions.h"

namespace rdmashim::broker {

// Writes the line to the stderr of each process that uses a device. A reader can hold that up for
// only a moment. Returns false if the line has not been written by then.
bool TellJob(Sessions& sessions, const std::string& line);

}  // namespace rdmashim::broker
