// Tells `rdmashim status` about this sandbox.
#pragma once

#include <sys/types.h>

#include "base/unique_fd.h"

namespace rdmashim::broker {

struct Sandbox;

// Answers each client of `server`, from audit::ListenForStatus, that is root or the broker's user.
void ServeStatus(Sandbox& sandbox, UniqueFd server, pid_t first_process);

}  // namespace rdmashim::broker
