// The needs of rdma_cm commands and events. One node serves every device, and the kernel picks the
// device and the source address, so the broker asks it about an id before each use.
#pragma once

#include "broker/core/cm_channel.h"
#include "broker/stages/vetting.h"

namespace rdmashim::broker {

// Whether any of the checks below could matter in this sandbox.
bool WatchesCm(const Config& config);

bool SetsTypeOfService(const verbs::Request& request);

// The needs of a request and of the id that it names, which the caller must have locked. Returns 0,
// or an error that the kernel would give.
Result RequireForCommand(Vetting& vetting, CmChannel channel);

// The needs of an id as it stands: its device, addresses and partition.
void RequireForId(Vetting& vetting, const rdma_ucm_query_addr_resp& id);

}  // namespace rdmashim::broker
