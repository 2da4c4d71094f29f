#pragma once

#include <linux/seccomp.h>

#include "broker/core/call.h"

#include <functional>

namespace rdmashim::broker {

// Serves the listener until no process is left under its filter, and then calls `hung_up` on the
// event loop. Returns false if it has no thread for that.
bool Serve(Sandbox& sandbox, const std::shared_ptr<const Listener>& listener,
           std::function<void()> hung_up);

}  // namespace rdmashim::broker
