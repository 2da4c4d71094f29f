#pragma once

#include "broker/session/call.h"
#include "policy/verdict.h"

namespace rdmashim::broker {

// Whether the slot's sealed part is in the caller's address space, and may be rewritten.
policy::Needs WindowNeeds(const Call& call, SlotState& slot)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);

}  // namespace rdmashim::broker
