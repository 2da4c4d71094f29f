#include "policy/policy_file.h"

#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "policy/ceiling.h"
#include "policy/reader.h"
#include "protocol/call.h"
#include "protocol/window.h"

namespace rdmashim::broker {
namespace {

uint64_t Fingerprint(const std::string& text) {
  return protocol::PolicyFingerprint(text.data(), text.size());
}

absl::StatusOr<PolicyFile> ReadPolicy(const std::string& path) {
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
  if (error) {
    return absl::ErrnoToStatus(error.value(), "cannot place audit.file; give an absolute path");
  }
  return PolicyFile{*std::move(policy),
                    path,
                    absl::StrFormat("%016x", Fingerprint(*text)),
                    {Fingerprint(path), Fingerprint(*text)}};
}

}  // namespace

absl::StatusOr<PolicyFile> LoadPolicy(const std::string& path, bool learning) {
  // One that is there and cannot be read, such as a dangling link, stops everything.
  struct stat status {};
  const bool has_ceiling = lstat(policy::kCeilingPath, &status) == 0 || errno != ENOENT;
  absl::StatusOr<PolicyFile> file =
      ReadPolicy(path.empty() && has_ceiling && !learning ? policy::kCeilingPath : path);
  if (!file.ok()) return file;
  if (learning) {
    policy::Rules& rules = file->policy.rules;
    rules.qp_types = UINT32_MAX;
    rules.devx = rules.flow_steering = file->policy.gpu.names_dmabuf = true;
  }
  if (path.empty() && !learning) {
    // What the default policy leaves out must be asked for, also where the ceiling has it.
    policy::Rules& rules = file->policy.rules;
    rules.qp_types &= ~policy::kRawPacket;
    rules.devx = rules.flow_steering = false;
  }
  if (!has_ceiling || file->path == policy::kCeilingPath) return file;
  absl::StatusOr<PolicyFile> ceiling = ReadPolicy(policy::kCeilingPath);
  if (!ceiling.ok()) return ceiling;
  policy::Narrow(file->policy, std::move(ceiling->policy));
  return file;
}

}  // namespace rdmashim::broker
