// What a process asks for when it starts, and when it first uses a device.
#pragma once

#include "broker/session/call.h"
#include "broker/session/sessions.h"
#include "broker/stages/config.h"

namespace rdmashim::broker {

// Each serves the op of its name; see protocol/call.h.
void Hello(const Call& call, const Config& config, Sessions& sessions);
void Attach(const Call& call, const Config& config, Sessions& sessions,
            const std::shared_ptr<audit::Auditor>& auditor, uint64_t member);
void GiveView(const Call& call, const Config& config);
void GiveWindow(const Call& call);

}  // namespace rdmashim::broker
