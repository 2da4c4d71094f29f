// A launch inside a shared sandbox, with a policy of its own. A process can have only one seccomp
// listener, so the launch keeps the one that it has, and its processes are told by their label.
#pragma once

#include "broker/state/member.h"

namespace rdmashim::broker {

// Op::kNarrow. `root` is the member whose listener the call came by.
void Narrow(const Call& call, Member& root);

// `root`, or the launch inside it that the thread belongs to. Null if the thread has gone.
Member* MemberOf(pid_t thread, Member& root);

}  // namespace rdmashim::broker
