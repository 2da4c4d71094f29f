// The broker process, from the handshake to the end of its sandbox.
#pragma once

#include "base/unique_fd.h"
#include "broker/state/configure.h"

namespace rdmashim::broker {

// `channel` leads to the process that is to be confined; see protocol/handshake.h.
[[noreturn]] void RunDaemon(UniqueFd channel, Options options);

}  // namespace rdmashim::broker
