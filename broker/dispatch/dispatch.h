// Hands each trapped system call to the code that serves its kind.
#pragma once

#include <functional>
#include <memory>

#include "broker/notify/listener.h"
#include "broker/state/member.h"

namespace rdmashim::broker {

// Serves the listener until no process is left under its filter, and then calls `hung_up` on the
// event loop. Returns false if it has no thread for that.
bool Serve(const std::shared_ptr<Member>& member, const std::shared_ptr<const Listener>& listener,
           std::function<void()> hung_up);

}  // namespace rdmashim::broker
