// Reads the files of /etc/rdmashim. Operators often rewrite one in place, with `cp` or `>`, and
// half of it can be valid: a policy with fewer rules, or another user's uid. So each function here
// waits up to three seconds for the file's writers to close it, and keeps new ones out while it
// reads.
//
// The status is Unavailable if a writer still has the file open, and OutOfRange if the file has
// more than `max_bytes`.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace rdmashim {

// Holds one line in memory at a time. Each has its line feed. Stops at the first error of `visit`.
absl::Status ForEachSiteLine(const std::string& path, size_t max_bytes,
                             absl::FunctionRef<absl::Status(absl::string_view line)> visit);

absl::StatusOr<std::string> ReadSiteFile(const std::string& path, size_t max_bytes = SIZE_MAX);

// The first line, without a byte order mark or surrounding space. Empty if there is no such file.
absl::StatusOr<std::string> ReadSiteSetting(const std::string& path);

}  // namespace rdmashim
