// The rules that do not hold on this host's devices, for `check` and `doctor`.
#pragma once

#include <string>
#include <vector>

#include "host/rdma_devices.h"
#include "policy/layers.h"
#include "verbs/schema.h"

namespace rdmashim::cli {

std::vector<std::string> NotesOnDevice(const policy::Layers& layers, const host::RdmaDevice& device,
                                       const verbs::Vendor& vendor);

}  // namespace rdmashim::cli
