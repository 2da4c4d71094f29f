// Start-up: checks the host, and compiles what will confine the program.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/capabilities.h"
#include "broker/stages/config.h"
#include "confine/filter.h"
#include "policy/policy_file.h"

namespace rdmashim::broker {

struct Options {
  std::string policy{};  // a path; empty for the default policy
  grant::Narrowing narrowing{};
  bool is_one_rank = false;  // a launcher started the sandbox as one of several ranks on this node
  std::string learn{};       // if set, allow everything, and add what was learnt to this file
  bool shared = false;       // it is a pod's or a job's, whose members' devices and policies differ
};

// What a broker that root starts needs for reading /proc, opening nodes and setting a caller's
// limits. No command uses them.
inline constexpr uint64_t kOwnCapabilities = CapabilityBit(CAP_SYS_PTRACE) |
                                             CapabilityBit(CAP_DAC_OVERRIDE) |
                                             CapabilityBit(CAP_SYS_RESOURCE);
// What it needs to bind a low port or set a Q_Key, for a caller that has them too.
inline constexpr uint64_t kCommandCapabilities =
    CapabilityBit(CAP_NET_BIND_SERVICE) | CapabilityBit(CAP_NET_RAW);

// Errors name the cause and the remedy.
absl::StatusOr<Config> Configure(policy::PolicyFiles files, const Options& options);

// For processes that run already, and began under `start`.
absl::StatusOr<Config> Reconfigure(const Config& start, policy::PolicyFiles files);

// `landlock_abi` is the one that the ruleset was built for, or 0 if there is none.
confine::FilterOptions FilterFor(const Config& config, int landlock_abi);

// For processes that a device cgroup keeps from the nodes.
absl::StatusOr<protocol::Confinement> ConfinementFor(const Config& config);
// For processes under these layers whose devices are not known yet.
absl::StatusOr<protocol::Confinement> ConfinementFor(const policy::Layers& layers);
// For those that no broker will serve, and that are to have no device.
absl::StatusOr<protocol::Confinement> ConfinementWithoutBroker();

}  // namespace rdmashim::broker
