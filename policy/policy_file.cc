#include "policy/policy_file.h"

#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "base/fingerprint.h"
#include "policy/ceiling.h"
#include "policy/reader.h"

namespace rdmashim::policy {
namespace {

uint64_t HashOf(const std::string& text) { return Fingerprint(text.data(), text.size()); }

absl::StatusOr<PolicyFile> ReadPolicy(const std::string& path) {
  const absl::StatusOr<std::string> text = path.empty() ? "" : ReadPolicyText(path);
  if (!text.ok()) return text.status();
  absl::StatusOr<Policy> policy = ParsePolicy(*text, path);
  if (!policy.ok()) return policy.status();
  // The broker leaves the program's folder.
  std::error_code error;
  if (!policy->audit_file.empty() && policy->audit_file != kSyslog) {
    policy->audit_file = std::filesystem::absolute(policy->audit_file, error);
  }
  if (error) {
    return absl::ErrnoToStatus(error.value(), "cannot place audit.file; give an absolute path");
  }
  return PolicyFile{*std::move(policy),
                    path,
                    absl::StrFormat("%016x", HashOf(*text)),
                    {HashOf(path), HashOf(*text)}};
}

}  // namespace

absl::StatusOr<PolicyFile> LoadPolicy(const std::string& path, bool learning) {
  // One that is there and cannot be read, such as a dangling link, stops everything.
  struct stat status {};
  const bool has_ceiling = lstat(kCeilingPath, &status) == 0 || errno != ENOENT;
  absl::StatusOr<PolicyFile> file =
      ReadPolicy(path.empty() && has_ceiling && !learning ? kCeilingPath : path);
  if (!file.ok()) return file;
  if (learning) {
    Rules& rules = file->policy.rules;
    rules.qp_types = UINT32_MAX;
    rules.devx = rules.flow_steering = file->policy.gpu.names_dmabuf = true;
  }
  if (path.empty() && !learning) {
    // What the default policy leaves out must be asked for, also where the ceiling has it.
    Rules& rules = file->policy.rules;
    rules.qp_types &= ~kRawPacket;
    rules.devx = rules.flow_steering = false;
  }
  if (!has_ceiling || file->path == kCeilingPath) return file;
  absl::StatusOr<PolicyFile> ceiling = ReadPolicy(kCeilingPath);
  if (!ceiling.ok()) return ceiling;
  Narrow(file->policy, std::move(ceiling->policy));
  return file;
}

}  // namespace rdmashim::policy
