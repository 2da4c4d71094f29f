// Start-up: checks the host, and compiles what will confine the program.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grant/gpu_grant.h"
#include "grant/rdma_grant.h"
#include "policy/policy_file.h"
#include "base/shared_memory.h"
#include "policy/policy.h"
#include "protocol/handshake.h"
#include "sandbox/filter.h"
#include "sandbox/landlock.h"
#include "host/nodes.h"
#include "sysfs_overlay/view_builder.h"

namespace rdmashim::broker {

struct Options {
  std::string policy{};                // a path; empty for the default policy
  std::vector<std::string> devices{};  // if any, they narrow the policy's
  std::vector<std::string> gpus{};     // likewise
  // For a container: the nodes in its spec, which narrow both. Its device cgroup hides the nodes.
  std::optional<std::vector<sandbox::HostNode>> nodes{};
  bool is_one_rank = false;  // a launcher started the sandbox as one rank of a job
  std::string learn{};       // if set, allow everything, and add what was learnt to this file
};

// All that start-up settles.
struct Config {
  // Whether needs are worked out even where no rule asks for them.
  [[nodiscard]] bool sees_all() const { return learning || policy.audit_all; }

  // Whether the shim may refuse repeats by itself, unrecorded.
  [[nodiscard]] bool early_check() const { return policy.enforce && policy.audit_file.empty(); }

  [[nodiscard]] bool hides_devices() const { return policy.enforce && grant.restricted(); }

  policy::Policy policy;
  std::string policy_path;
  std::string policy_hash;
  std::vector<uint64_t> fingerprints;
  bool learning;
  Grant grant;
  GpuGrant gpus;
  std::vector<protocol::NodePattern> guarded{};
  std::optional<sandbox::Fence> fence{};
  std::optional<std::vector<sandbox::HostNode>> nodes{};  // as in Options
  std::optional<SharedMemory> view{};                     // a sysfs::View
  std::vector<std::string> hidden_functions{};            // the PCI functions that it leaves out
  std::vector<std::string> warnings{};
};

// Errors name the cause and the remedy.
absl::Status CheckHost();
absl::StatusOr<Config> Configure(PolicyFile file, const Options& options);

Grant GrantOf(const policy::Policy& policy, const Options& options = {},
              const std::string& root = "/sys");

// What a sandbox with this policy and grant sees of `root`.
sysfs::Selection SelectionOf(const policy::Policy& policy, const Grant& grant, const GpuGrant& gpus,
                             const std::string& root = "/sys");

// Unless the policy says, dma-bufs are on exactly when a NIC is granted.
void SettleDmabuf(policy::Policy& policy, const Grant& grant);

// `landlock_abi` is the one that the fence was built for, or 0 if there is none.
sandbox::FilterOptions FilterFor(const Config& config, int landlock_abi);
absl::StatusOr<protocol::Offer> MakeOffer(std::span<const protocol::NodePattern> guarded,
                                          const sandbox::FilterOptions& options, bool landlock);

}  // namespace rdmashim::broker
