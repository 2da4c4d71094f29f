// Opening an ordinary file that Landlock has no rule for, as it appeared after the sandbox began.
#pragma once

#include "broker/session/call.h"
#include "broker/session/process_labels.h"
#include "broker/stages/config.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

// Op::kOpenFile.
void OpenFile(const Call& call, const Config& config, ProcessLabels& labels,
              const Recorder& recorder);

}  // namespace rdmashim::broker
