#include "control/label.h"

#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/status_macros.h"

namespace rdmashim::control {

absl::StatusOr<rlim_t> LabelOf(pid_t thread) {
  if (rlimit limit{}; prlimit(thread, RLIMIT_LOCKS, nullptr, &limit) == 0) return limit.rlim_max;
  // /proc is slower, but shows the limit to a caller with other ids too.
  constexpr std::string_view kRow = "Max file locks";
  ASSIGN_OR_RETURN(const std::string text,
                   ReadWholeFile(absl::StrCat("/proc/", thread, "/limits")));
  const size_t row = text.find(kRow);
  if (row == std::string::npos) return absl::NotFoundError("the process has gone");
  std::string soft;
  std::string hard;
  std::istringstream(text.substr(row + kRow.size())) >> soft >> hard;
  rlim_t label = 0;
  return absl::SimpleAtoi(hard, &label) ? label : RLIM_INFINITY;
}

rlim_t BrokerLabel(const std::string& sandbox) {
  return kLowestSandboxLabel + (strtoull(sandbox.c_str(), nullptr, 16) + 1) * kLabelsOfSandbox - 1;
}

std::string SandboxOf(rlim_t label) {
  if (label / kLowestSandboxLabel != 1) return "";
  return absl::StrFormat("%012x", (label - kLowestSandboxLabel) / kLabelsOfSandbox);
}

}  // namespace rdmashim::control
