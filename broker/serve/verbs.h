// uverbs commands, in the caller and in the broker.
#pragma once

#include "broker/core/call.h"

namespace rdmashim::broker {

// Op::kSealed. Vets the request, writes it to the window, and lets the caller's ioctl go on.
void SealVerbs(const Call& call);

// Op::kDone.
void FinishSealed(const Call& call);

// Op::kVerbs.
Result RunVerbs(const Call& call);

}  // namespace rdmashim::broker
