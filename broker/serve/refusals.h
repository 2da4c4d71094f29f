// Says why the sandbox itself, and no key of the policy, refuses a system call.
#pragma once

#include "broker/core/call.h"
#include "broker/core/config.h"
#include "broker/stages/record.h"
#include "sandbox/refusals.h"

namespace rdmashim::broker {

// Fails the call. A process's first such refusal gets a line and a record.
void RefuseCall(const Call& call, const sandbox::Refusal& refusal, const Recorder& recorder);

// The same for one that the filter has trapped, unless it is a library's probe.
void RefuseTrapped(const Call& call, const seccomp_data& data, const sandbox::Refusal& refusal,
                   const Recorder& recorder);

// Op::kLosses.
Result LossesOf(const Config& start);

}  // namespace rdmashim::broker
