// Opening and closing on the program's behalf.
#pragma once

#include "broker/core/call.h"

namespace rdmashim::broker {

// Each serves the op of the same name; see protocol/call.h.
void LookupNode(const Call& call);
void OpenFile(const Call& call);
Result OpenNode(const Call& call);
Result Adopt(const Call& call);
Result Close(const Call& call);

}  // namespace rdmashim::broker
