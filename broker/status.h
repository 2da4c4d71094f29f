// Tells `rdmashim status` about this sandbox.
#pragma once

#include <sys/types.h>

#include "base/unique_fd.h"

namespace rdmashim::broker {

class Sandbox;

// `server` is from audit::ListenForStatus. Root and `user` may ask.
void ServeStatus(Sandbox& sandbox, UniqueFd server, uid_t user = geteuid());

}  // namespace rdmashim::broker
