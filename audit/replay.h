// `rdmashim check --against`: puts the needs in an audit log to another policy.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "audit/auditor.h"
#include "policy/policy.h"

namespace rdmashim::audit {

absl::StatusOr<Json> ReplayLog(const policy::Policy& policy, const std::string& path);

}  // namespace rdmashim::audit
