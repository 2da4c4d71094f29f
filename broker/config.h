// Start-up: reads the policy, checks the host, and compiles what will confine the program.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "broker/call.h"
#include "protocol/handshake.h"

namespace rdmashim::broker {

struct Options {
  std::string policy;                // a path; empty for the default policy
  std::vector<std::string> devices;  // if any, they narrow the policy's
};

struct PolicyFile {
  policy::Policy policy;
  std::vector<uint64_t> fingerprints;
};

// Errors name the cause and the remedy.
absl::StatusOr<PolicyFile> LoadPolicy(const std::string& path);
absl::StatusOr<Config> Configure(const PolicyFile& file, const std::vector<std::string>& devices);

// `landlock_abi` is the one that the fence was built for, or 0 if there is none.
absl::StatusOr<protocol::Offer> MakeOffer(std::span<const protocol::NodePattern> guarded,
                                          int landlock_abi);

}  // namespace rdmashim::broker
