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
  // The broker changes to /, where a relative path would name another file.
  std::error_code error;
  if (policy->Restricts(Key::kAuditFile) && policy->audit_file() != kSyslog) {
    (*policy)[Key::kAuditFile].entries = {std::filesystem::absolute(policy->audit_file(), error)};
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
  for (const KeyRow& row : kKeys) {
    if (row.syntax.type != Type::kSwitch && row.syntax.type != Type::kWords) continue;
    Value& value = file->policy[row.key];
    if (learning) {
      value = {.set_in_file = row.syntax.type == Type::kSwitch, .number = UINT32_MAX};
    } else if (path.empty()) {
      // What the default policy leaves out must be asked for, also where the ceiling has it.
      value.number &= *row.default_value;
    }
  }
  if (!has_ceiling || file->path == kCeilingPath) return file;
  absl::StatusOr<PolicyFile> ceiling = ReadPolicy(kCeilingPath);
  if (!ceiling.ok()) return ceiling;
  Narrow(file->policy, std::move(ceiling->policy));
  return file;
}

}  // namespace rdmashim::policy
