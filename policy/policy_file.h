// Finds and reads the files that a sandbox's layers come from.
#pragma once

#include <string>
#include <vector>

#include <array>
#include <optional>
#include "absl/status/statusor.h"
#include "policy/layers.h"

namespace rdmashim::policy {

inline constexpr const char* kCeilingPath = "/etc/rdmashim/policy.toml";
inline constexpr const char* kTenantFolder = "/etc/rdmashim/tenants";
inline constexpr auto kTenantKinds =
    std::to_array<const char*>({"namespace", "account", "partition", "qos", "user"});

struct PolicySources {
  std::string job{};                       // a path; empty for the default policy
  std::vector<std::string> tenants{};      // each as KIND/NAME; it need have no file
  bool learning = false;                   // the job's own layer allows everything
  std::optional<std::string> job_nodes{};  // as Slurm lists them
};

struct PolicyFiles {
  Layers layers;
  // Records and reports name the job's file or, if it has none, the ceiling.
  std::string path{};
  std::string hash{};  // of the text
  // By which a nested launch names a policy that holds already.
  std::vector<uint64_t> fingerprints{};
  std::optional<std::string> job_nodes{};
};

absl::StatusOr<PolicyFiles> LoadPolicy(const PolicySources& sources);

// With the operator's /etc/rdmashim/policies/NAME.toml: as the job's policy if that is still the
// default, and otherwise as a further layer. An empty name adds nothing.
absl::StatusOr<PolicyFiles> WithNamedPolicy(PolicyFiles files, const std::string& name);

// With a further layer that a program in the sandbox has handed in. `path` only names it.
absl::StatusOr<PolicyFiles> WithOwnPolicy(PolicyFiles files, const std::string& path,
                                          const std::string& text);

// Whether it can name a file in /etc/rdmashim: letters, digits, '-', '_' and '.', but no '.' first.
bool IsPlainName(const std::string& name);

}  // namespace rdmashim::policy
