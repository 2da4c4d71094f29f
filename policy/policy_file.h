// Finds and reads the policy that a sandbox is under.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "policy/policy.h"

namespace rdmashim::policy {

struct PolicyFile {
  Policy policy;
  std::string path;
  std::string hash;                    // of the text
  std::vector<uint64_t> fingerprints;  // of the path and of the text
};

// Under the site's ceiling, if there is one. With no path, the ceiling or else the default policy.
absl::StatusOr<PolicyFile> LoadPolicy(const std::string& path, bool learning = false);

}  // namespace rdmashim::policy
