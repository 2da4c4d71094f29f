// Runs a call that has effects exactly once, however often it comes.
//
// A signal makes the kernel abandon a notification and send it again, and the shim makes a call
// that it has posted if the poller is slow. The sequence number tells such a repeat from a new
// call. The repeat gets the first one's result, whenever that is ready.
#pragma once

#include "broker/state/member.h"

namespace rdmashim::broker {

// After -EINTR nothing has been done, so a repeat runs and does not get that result.
using Once = Result (*)(Generation&, const Call&);

// Answers the notification.
void RunOnce(Once run, Generation& services, const Call& call, uint64_t sequence);

// Answers in the mailbox. Returns false if the shim has given up waiting there.
bool RunPosted(Once run, Generation& services, const Call& call, uint64_t sequence);

}  // namespace rdmashim::broker
