// The needs of a DEVX command, which are those of its twin in verbs.
#pragma once

#include "broker/stages/needs.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// The needs of a DEVX firmware command. A request without an inbox has none.
policy::Needs FirmwareNeeds(const NeedsContext& context, const verbs::Request& request,
                            const host::RdmaDevice& device);

}  // namespace rdmashim::broker
