// Exporting GPU memory as a dma-buf, which runs in the broker.
#pragma once

#include "broker/session/call.h"
#include "broker/stages/record.h"
#include "grant/gpu_grant.h"

namespace rdmashim::broker {

// Op::kExport.
Result ExportDmabuf(const Call& call, const policy::Layers& layers, const grant::GpuGrant& gpus,
                    const Recorder& recorder);

}  // namespace rdmashim::broker
