// `rdmashim check --against`: puts the needs in an audit log to another policy.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "audit/auditor.h"
#include "policy/layers.h"

namespace rdmashim::audit {

absl::StatusOr<Json> ReplayLog(const policy::Layers& layers, const std::string& path);

}  // namespace rdmashim::audit
