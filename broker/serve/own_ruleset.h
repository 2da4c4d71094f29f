// The trapped calls by which a program restricts itself with Landlock; see
// session/process_labels.h.
#pragma once

#include "broker/session/call.h"
#include "broker/session/process_labels.h"
#include "broker/stages/config.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

// landlock_restrict_self(fd).
void NoteOwnRuleset(const Call& call, const Config& config, ProcessLabels& labels);

// setrlimit or prlimit, of RLIMIT_LOCKS.
void KeepLabel(const Call& call, const Config& config, ProcessLabels& labels,
               const Recorder& recorder);

}  // namespace rdmashim::broker
