// Reads the TOML policy file. docs/policy.md is its reference.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "policy/policy.h"

namespace rdmashim::policy {

absl::StatusOr<std::string> ReadPolicyText(const std::string& path);

// An error begins with `path`, the line and the column.
absl::StatusOr<Policy> ParsePolicy(std::string_view text, const std::string& path);

}  // namespace rdmashim::policy
