#include "broker/config.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "policy/names.h"
#include "policy/reader.h"
#include "protocol/call.h"
#include "protocol/window.h"
#include "sandbox/filter.h"
#include "sandbox/nodes.h"

namespace rdmashim::broker {
namespace {

uint64_t Fingerprint(const std::string& text) {
  return protocol::PolicyFingerprint(text.data(), text.size());
}

absl::Status CheckHost() {
  std::error_code error;
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) {
    return absl::FailedPreconditionError(
        "/proc does not show this PID namespace, so callers cannot be checked; mount a fresh "
        "/proc");
  }
  // The newest call that rdmashim cannot do without; SECCOMP_ADDFD_FLAG_SEND came with it.
  if (madvise(nullptr, 0, MADV_POPULATE_READ) != 0) {
    return absl::FailedPreconditionError("this kernel is too old; rdmashim needs Linux 5.14");
  }
  // With 0, a heap could begin at address 0, and the brk(0) that the filter allows would unmap it.
  uint64_t lowest = 0;
  if (!absl::SimpleAtoi(sysfs::ReadAttribute("/proc/sys/vm/mmap_min_addr"), &lowest) ||
      lowest == 0 || lowest > protocol::kWindowBase) {
    return absl::FailedPreconditionError(
        "vm.mmap_min_addr is unreadable, 0 or above 65536, so the sealed window cannot be kept; "
        "run `sysctl vm.mmap_min_addr=65536`");
  }
  return absl::OkStatus();
}

absl::Status BuildFence(Config& config) {
  const absl::StatusOr<std::string> devices = sandbox::ReadProcFile("/proc/devices");
  if (!devices.ok()) return devices.status();
  config.guarded = sandbox::NodePatterns(*devices, sysfs::CmNodeNumber());

  const int abi = sandbox::LandlockAbi();
  if (abi == 0) {
    if ((config.policy.accepted & policy::kHiddenNodes) != 0) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "Landlock is not available, so a program could open the device nodes itself; add landlock "
        "to the kernel's lsm= list, or do without it with accept = [\"hidden_nodes\"] in the "
        "policy");
  }
  const absl::StatusOr<std::string> mounts = sandbox::ReadProcFile("/proc/self/mountinfo");
  if (!mounts.ok()) return mounts.status();
  absl::StatusOr<sandbox::Fence> fence =
      sandbox::Fence::Build(abi, sandbox::NodePaths(*mounts), config.guarded);
  if (!fence.ok()) return fence.status();
  config.fence = *std::move(fence);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PolicyFile> LoadPolicy(const std::string& path) {
  const absl::StatusOr<std::string> text = path.empty() ? "" : policy::ReadPolicyText(path);
  if (!text.ok()) return text.status();
  absl::StatusOr<policy::Policy> policy = policy::ParsePolicy(*text, path);
  if (!policy.ok()) return policy.status();
  policy->rules.reserved_begin = protocol::kWindowBase;
  policy->rules.reserved_end = protocol::kWindowEnd;
  // The broker leaves the program's folder.
  std::error_code error;
  if (!policy->audit_file.empty() && policy->audit_file != policy::kSyslog) {
    policy->audit_file = std::filesystem::absolute(policy->audit_file, error);
  }
  if (error)
    return absl::ErrnoToStatus(error.value(), "cannot place audit.file; give an absolute path");
  return PolicyFile{*std::move(policy),
                    path,
                    absl::StrFormat("%016x", Fingerprint(*text)),
                    {Fingerprint(path), Fingerprint(*text)}};
}

Grant GrantOf(const policy::Policy& policy, const std::vector<std::string>& devices) {
  std::vector<Grant::Patterns> lists;
  if (policy.devices) lists.push_back(*policy.devices);
  if (!devices.empty()) lists.push_back(devices);
  return Grant(lists);
}

absl::StatusOr<Config> Configure(PolicyFile file, const Options& options) {
  if (const absl::Status status = CheckHost(); !status.ok()) return status;
  const bool learning = !options.learn.empty();
  if (learning) {
    policy::Rules& rules = file.policy.rules;
    rules.qp_types = UINT32_MAX;
    rules.devx = rules.flow_steering = true;
  }
  Grant grant = GrantOf(file.policy, options.devices);
  Config config = {.policy = std::move(file.policy),
                   .policy_path = std::move(file.path),
                   .policy_hash = std::move(file.hash),
                   .fingerprints = std::move(file.fingerprints),
                   .learning = learning,
                   .grant = std::move(grant)};
  if (const absl::Status status = BuildFence(config); !status.ok()) return status;
  return config;
}

absl::StatusOr<protocol::Offer> MakeOffer(std::span<const protocol::NodePattern> guarded,
                                          int landlock_abi) {
  const absl::StatusOr<std::vector<sock_filter>> filter = sandbox::CompileFilter(
      {.refuse_ioctl_only_opens =
           landlock_abi != 0 && landlock_abi < sandbox::kLandlockAbiWithIoctl});
  if (!filter.ok()) return filter.status();

  protocol::Offer offer{};
  if (filter->size() > offer.filter.size() || guarded.size() > offer.guarded.size()) {
    return absl::InternalError("the filter or the list of nodes does not fit the handshake");
  }
  offer.version = protocol::kVersion;
  offer.instructions = static_cast<uint16_t>(filter->size());
  offer.patterns = static_cast<uint16_t>(guarded.size());
  offer.landlock = landlock_abi != 0;
  std::ranges::copy(*filter, offer.filter.begin());
  std::ranges::copy(guarded, offer.guarded.begin());
  return offer;
}

}  // namespace rdmashim::broker
