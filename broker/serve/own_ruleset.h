// The trapped calls by which a program restricts itself with Landlock; see core/own_limits.h.
#pragma once

#include "broker/session/call.h"
#include "broker/session/own_limits.h"
#include "broker/stages/config.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

// landlock_restrict_self(fd).
void NoteOwnRuleset(const Call& call, const Config& config, OwnLimits& own_limits);

// setrlimit or prlimit, of RLIMIT_LOCKS.
void KeepLabel(const Call& call, OwnLimits& own_limits, const Recorder& recorder);

}  // namespace rdmashim::broker
