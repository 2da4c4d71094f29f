// Start-up: checks the host, and compiles what will confine the program.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "broker/core/config.h"
#include "policy/policy_file.h"
#include "sandbox/filter.h"

namespace rdmashim::broker {

struct Options {
  std::string policy{};  // a path; empty for the default policy
  grant::Narrowing narrowing{};
  bool is_one_rank = false;  // a launcher started the sandbox as one of several ranks on this node
  std::string learn{};       // if set, allow everything, and add what was learnt to this file
};

// Errors name the cause and the remedy.
absl::StatusOr<Config> Configure(policy::PolicyFiles files, const Options& options);

// `landlock_abi` is the one that the ruleset was built for, or 0 if there is none.
sandbox::FilterOptions FilterFor(const Config& config, int landlock_abi);

}  // namespace rdmashim::broker
