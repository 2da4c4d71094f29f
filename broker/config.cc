#include "broker/config.h"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "policy/names.h"
#include "policy/reader.h"
#include "protocol/call.h"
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
  return PolicyFile{*std::move(policy), {Fingerprint(path), Fingerprint(*text)}};
}

absl::StatusOr<Config> Configure(const PolicyFile& file, const std::vector<std::string>& devices) {
  if (const absl::Status status = CheckHost(); !status.ok()) return status;
  std::vector<Grant::Patterns> lists;
  if (file.policy.devices) lists.push_back(*file.policy.devices);
  if (!devices.empty()) lists.push_back(devices);
  Config config = {.policy = file.policy,
                   .fingerprints = file.fingerprints,
                   .grant = Grant(lists),
                   .guarded = {},
                   .fence = {}};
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
