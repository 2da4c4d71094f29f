#pragma once

#include <malloc.h>

#include "agent/core/loop.h"

namespace rdmashim::agent {

// malloc would keep what a burst of handshakes, or a large job, has freed amid the rest.
// NOLINTNEXTLINE(misc-no-recursion): each call comes from the loop
inline void KeepGivingMemoryBack(Loop& loop) {
  malloc_trim(0);
  loop.After(absl::Minutes(1), [&loop] { KeepGivingMemoryBack(loop); });
}

}  // namespace rdmashim::agent
