// Finds and reads the files that a sandbox's layers come from.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "policy/layers.h"

namespace rdmashim::policy {

inline constexpr const char* kCeilingPath = "/etc/rdmashim/policy.toml";

struct PolicySources {
  std::string job{};                   // a path; empty for the default policy
  std::vector<std::string> tenants{};  // each as KIND/NAME; it need have no file
  bool learning = false;               // the job's own layer allows everything
};

struct PolicyFiles {
  Layers layers;
  // Records and reports name the job's file or, if it has none, the ceiling.
  std::string path{};
  std::string hash{};  // of the text
  // By which a nested launch names a policy that holds already.
  std::vector<uint64_t> fingerprints{};
};

absl::StatusOr<PolicyFiles> LoadPolicy(const PolicySources& sources);

// Whether it can name a file in /etc/rdmashim: letters, digits, '-', '_' and '.', but no '.' first.
bool IsPlainName(const std::string& name);

}  // namespace rdmashim::policy
