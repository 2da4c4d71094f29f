// Where audit records go: a file, one a line, or syslog.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"
#include "policy/policy.h"

namespace rdmashim::audit {

// Not thread-safe. Never waits for a reader.
class AuditLog {
 public:
  // `destination` is a path, or policy::kSyslog.
  static absl::StatusOr<AuditLog> Open(const std::string& destination);

  // Returns 0, or the errno with which the record was lost.
  int Write(const std::string& record);

  [[nodiscard]] const std::string& destination() const { return destination_; }

 private:
  AuditLog(std::string destination, UniqueFd fd)
      : destination_(std::move(destination)), fd_(std::move(fd)) {}

  std::string destination_;
  UniqueFd fd_;
  bool torn_ = false;  // the file ends in part of a line
};

// None if the policy names no file.
absl::StatusOr<std::optional<AuditLog>> OpenAuditLog(const policy::Policy& policy);

}  // namespace rdmashim::audit
