// NVIDIA's classes and controls under gpu.strict, where the driver reads only the broker's copy.
#pragma once

#include "broker/session/call.h"
#include "broker/stages/record.h"
#include "grant/gpu_grant.h"

namespace rdmashim::broker {

// Op::kGpuCopy. Has a helper process make the call.
Result RunGpuCopy(const Call& call, const policy::Layers& layers, const grant::GpuGrant& gpus,
                  const Recorder& recorder);

// Op::kGpuSealed. Writes the argument to the window, and lets the caller's ioctl go on.
void SealGpuIoctl(const Call& call, uint32_t request, const policy::Layers& layers, unsigned driver,
                  const Recorder& recorder);

}  // namespace rdmashim::broker
