// Under observation no fault of rdmashim's may stop a job, or print into its output.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "audit/auditor.h"

namespace rdmashim::audit {

// Records why a job or a container would not have started. `process` is its first.
void RecordObjection(Auditor& auditor, pid_t process, const std::string& reason);

// Tells syslog that `what` runs, and that the audit log will lack it.
void ReportUnobserved(const std::string& what, const absl::Status& cause);

// For the operator, where no stderr is left.
void ReportToSyslog(const std::string& warning);

}  // namespace rdmashim::audit
