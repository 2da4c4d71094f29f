// Finds and reads the files that a sandbox's layers come from.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fields.h"
#include "policy/layers.h"

namespace rdmashim::policy {

inline constexpr const char* kCeilingPath = "/etc/rdmashim/policy.toml";
inline constexpr const char* kDefaultPath = "/etc/rdmashim/default.toml";
inline constexpr const char* kNamedFolder = "/etc/rdmashim/policies";
inline constexpr const char* kTenantFolder = "/etc/rdmashim/tenants";
inline constexpr auto kTenantKinds =
    std::to_array<const char*>({"namespace", "account", "partition", "qos", "user"});

// A policy file's text. A job's own is read only once, as the job may be able to write its file.
struct PolicyText {
  // `path` is empty for the default policy.
  static absl::StatusOr<PolicyText> Read(const std::string& path);

  std::string path{};
  std::string text{};
  std::string folder{};  // in which relative paths begin; empty if it could not be found

  RDMASHIM_FIELDS(path, text, folder)
};

struct PolicySources {
  std::string job{};                       // a path; empty for the site's default, or rdmashim's
  std::vector<std::string> tenants{};      // each as KIND/NAME; it need have no file
  bool learning = false;                   // the job's own layer allows everything
  std::optional<std::string> job_nodes{};  // as Slurm lists them
  std::string folder{};  // where the sandbox started; a relative path in a site's file begins there
  bool has_agent = false;  // which says who is of the job, so that the hosts file need not
};

struct PolicyFiles {
  [[nodiscard]] bool Obeys(uint64_t fingerprint) const {
    return known_paths.contains(fingerprint) || known_texts.contains(fingerprint);
  }

  Layers layers;
  // Records and reports name the job's file or, if it has none, the ceiling.
  std::string path{};
  std::string hash{};  // of the text
  // Fingerprints by which a nested launch names a policy that holds already. A path stays after
  // `apply` has replaced its file, as the sandbox's processes inherit it in RDMASHIM_POLICY.
  std::set<uint64_t> known_paths{};
  std::set<uint64_t> known_texts{};

  // What Reload starts from.
  PolicySources sources{};
  PolicyText own{};
  std::vector<std::string> names{};  // as given to WithNamedPolicies
  std::string replaced{};            // the named policy whose place `own` has taken
  bool began_enforced = false;       // nothing that joins its sandbox may be only observed
  uint64_t generation = 0;           // how often the running sandbox's policy has been changed
};

absl::StatusOr<PolicyFiles> LoadPolicy(const PolicySources& sources);
// The same, with the job's own file already read.
absl::StatusOr<PolicyFiles> LoadPolicy(PolicySources sources, const PolicyText& own);

// The policy files that /etc/rdmashim has, from the top.
std::vector<std::string> SiteFiles();

// Whether the ceiling observes and none of SiteFiles enforces, so that no imposed sandbox does. A
// file that cannot be read may be meant to.
bool SiteObserves();

// For a tenant that a user names. One that an engine names need have no file.
absl::Status CheckHasFile(const std::string& tenant);

// The next generation: with the site's files as they are now, and with its cuts. `own` takes the
// place of the job's policy.
absl::StatusOr<PolicyFiles> Reload(const PolicyFiles& earlier,
                                   const std::optional<PolicyText>& own);

// With the operator's /etc/rdmashim/policies/NAME.toml for each name: as the job's policy if that
// is still the default, and otherwise as a further layer. An empty name adds nothing. A file that
// cannot be read is an error, unless it is one of the `fallback` layers.
absl::StatusOr<PolicyFiles> WithNamedPolicies(PolicyFiles files,
                                              const std::vector<std::string>& names,
                                              std::span<const Layer> fallback = {});

// With a further layer that a program in the sandbox has handed in. `path` only names it.
absl::StatusOr<PolicyFiles> WithOwnPolicy(PolicyFiles files, const std::string& path,
                                          const std::string& text);

// Whether it can name a file in /etc/rdmashim: letters, digits, '-', '_' and '.', but no '.' first.
bool IsPlainName(const std::string& name);

}  // namespace rdmashim::policy
