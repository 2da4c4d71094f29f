// The needs of NVIDIA's ioctls and nodes.
#pragma once

#include <optional>

#include "broker/stages/decode.h"
#include "grant/gpu_grant.h"
#include "policy/verdict.h"

namespace rdmashim::broker {

// The errno of a need that a subcommand has, as opposed to its whole escape.
inline constexpr int kSubcommandError = EOPNOTSUPP;

// The needs of an ioctl that runs in the caller. If its subcommand has not been read, it did not
// come from the shim. `on_nvidia_fd` then says whether it may be NVIDIA's at all, as other drivers
// use the same numbers.
policy::Needs GpuIoctlNeeds(const policy::Layers& layers, const GpuIoctl& ioctl, bool on_nvidia_fd);

// The needs of a call that a helper is to make, and of one that is to be sealed at `address`.
policy::Needs GpuCopyNeeds(const policy::Layers& layers, const DecodedGpuCopy& copy);
policy::Needs GpuSealedNeeds(const policy::Layers& layers, const DecodedGpuCopy& copy,
                             uint64_t address, size_t slot);

// Whether it registers GPU memory that the policy lets no other driver pin. CUDA does that for all
// its memory, so it is told of success, and a NIC then finds none, as on a host without
// nvidia-peermem.
bool IsWithheld(const policy::Layers& layers, const GpuIoctl& ioctl);

// What the shim is told: 0 if the call runs.
Result AsGpuAnswer(const policy::Verdict& verdict, bool withheld);

policy::Needs GpuNodeNeeds(const grant::GpuNode& node);

// The needs of an export from `node`, which is whatever the program passed.
policy::Needs ExportNeeds(const policy::Layers& layers, const std::optional<grant::GpuNode>& node);

}  // namespace rdmashim::broker
