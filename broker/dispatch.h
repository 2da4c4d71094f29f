#pragma once

#include <linux/seccomp.h>

#include "broker/call.h"

namespace rdmashim::broker {

// Serves one notification. May block, and runs on many threads at once.
void Dispatch(Sandbox& sandbox, const seccomp_notif& notification);

}  // namespace rdmashim::broker
