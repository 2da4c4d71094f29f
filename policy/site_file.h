// The site's files are often written again in place, by `cp` or `>`. Half of such a file can be a
// valid policy with fewer rules, under which a job would run for the rest of its life.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmashim::policy {

// Waits a few seconds at most for the file's writers to close it. New ones then wait for as long as
// the result lives. A file that cannot be opened is left for its reader to report.
absl::StatusOr<UniqueFd> ExcludeWriters(const std::string& path);

}  // namespace rdmashim::policy
