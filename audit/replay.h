// `rdmashim check --against`: puts the needs in an audit log to another policy.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "audit/auditor.h"
#include "policy/policy.h"

namespace rdmashim::cli {

absl::StatusOr<broker::Json> ReplayLog(const policy::Policy& policy, const std::string& path);
void PrintReplay(const broker::Json& replay);

}  // namespace rdmashim::cli
