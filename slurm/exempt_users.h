// The users who keep their devices outside a job: system daemons, and whom the operator names.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "confine/device_program.h"

namespace rdmashim::slurm {

inline constexpr const char* kExemptUsersPath = "/etc/rdmashim/exempt-users";

struct ExemptUsers {
  static constexpr size_t kMostRanges = 1000;

  static ExemptUsers Read(const std::string& passwd = "/etc/passwd",
                          const std::string& list = kExemptUsersPath);

  [[nodiscard]] bool Has(uid_t user) const;

  std::vector<confine::UserRange> ranges;
  // The list's first error. A bad entry exempts nobody, and the others still count. Unavailable if
  // the list is being written, in which case `ranges` has only the system accounts.
  absl::Status status;
};

}  // namespace rdmashim::slurm
