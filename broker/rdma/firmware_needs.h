// The needs of a DEVX command, which are those of its twin in verbs.
#pragma once

#include "broker/stages/needs.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// None for a request that has no inbox.
policy::Needs FirmwareNeeds(const NeedsContext& context, const verbs::Request& request,
                            const host::RdmaDevice& device);

}  // namespace rdmashim::broker
