// Start-up: reads the policy, checks the host, and compiles what will confine the program.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "broker/grant.h"
#include "policy/policy.h"
#include "protocol/handshake.h"
#include "sandbox/landlock.h"

namespace rdmashim::broker {

struct Options {
  std::string policy;                // a path; empty for the default policy
  std::vector<std::string> devices;  // if any, they narrow the policy's
  std::string learn;  // if set, allow everything, and add what was learnt to this file
};

struct PolicyFile {
  policy::Policy policy;
  std::string path;
  std::string hash;                    // of the text
  std::vector<uint64_t> fingerprints;  // of the path and of the text
};

// All that start-up settles.
struct Config {
  // Whether needs are worked out even where no rule asks for them.
  [[nodiscard]] bool sees_all() const { return learning || policy.audit_all; }

  // Whether the shim may refuse repeats by itself, unrecorded.
  [[nodiscard]] bool early_check() const { return policy.enforce && policy.audit_file.empty(); }

  policy::Policy policy;
  std::string policy_path;
  std::string policy_hash;
  std::vector<uint64_t> fingerprints;
  bool learning;
  Grant grant;
  std::vector<protocol::NodePattern> guarded{};
  std::optional<sandbox::Fence> fence{};
};

// Errors name the cause and the remedy.
absl::StatusOr<PolicyFile> LoadPolicy(const std::string& path);
absl::StatusOr<Config> Configure(PolicyFile file, const Options& options);

Grant GrantOf(const policy::Policy& policy, const std::vector<std::string>& devices = {});

// `landlock_abi` is the one that the fence was built for, or 0 if there is none.
absl::StatusOr<protocol::Offer> MakeOffer(std::span<const protocol::NodePattern> guarded,
                                          int landlock_abi);

}  // namespace rdmashim::broker
