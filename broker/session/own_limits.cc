#include "broker/session/own_limits.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/credentials.h"
#include "base/files.h"
#include "base/threads.h"

namespace rdmashim::broker {
namespace {

// From /proc, which shows it to any user.
std::optional<rlim_t> ReadLabel(pid_t thread) {
  constexpr std::string_view kRow = "Max file locks";
  const std::string text = ReadWholeFile(absl::StrCat("/proc/", thread, "/limits")).value_or("");
  const size_t row = text.find(kRow);
  if (row == std::string::npos) return std::nullopt;
  std::string soft;
  std::string hard;
  std::istringstream(text.substr(row + kRow.size())) >> soft >> hard;
  rlim_t label = 0;
  return absl::SimpleAtoi(hard, &label) ? label : RLIM_INFINITY;
}

bool WriteLabel(pid_t thread, rlim_t label) {
  const rlimit limit = {label, label};
  bool written = prlimit(thread, RLIMIT_LOCKS, &limit, nullptr) == 0;
  const absl::StatusOr<Credentials> owner = Credentials::Read(thread);
  if (written || !owner.ok()) return written;
  // Without CAP_SYS_RESOURCE, as in a container, the real ids must be the process's.
  OnScratchThread([&] {
    syscall(SYS_setresgid, owner->fsgid, -1, -1);
    syscall(SYS_setresuid, owner->fsuid, -1, -1);
    written = prlimit(thread, RLIMIT_LOCKS, &limit, nullptr) == 0;
  });
  return written;
}

void KeepCommon(OwnLimits::Nodes& nodes, const std::optional<OwnLimits::Nodes>& other) {
  if (other) std::erase_if(nodes, [&](dev_t number) { return !other->contains(number); });
}

}  // namespace

OwnLimits::Label OwnLimits::Find(std::optional<rlim_t> limit) const {
  if (!limit) return {Nodes(), kUnknownPolicy};
  const auto found = labels_.find(*limit);
  Label label = found == labels_.end() ? Label() : found->second;
  if (!label.nodes) label.nodes = everyone_;
  if (label.nodes) KeepCommon(*label.nodes, everyone_);
  return label;
}

OwnLimits::Label OwnLimits::Of(pid_t thread) {
  const std::lock_guard lock(mutex_);
  return labels_.empty() ? Label{everyone_} : Find(ReadLabel(thread));
}

bool OwnLimits::Write(pid_t thread, std::optional<rlim_t> current, const Label& label) {
  // A hard limit can only be lowered. Processes with the same limits share one, so there are few.
  constexpr rlim_t kHighest = INT64_MAX;
  rlim_t limit = std::min(current.value_or(0), kHighest);
  while (limit != 0 && (labels_.contains(limit) ? labels_[limit] != label : limit == current)) {
    --limit;
  }
  if (limit == 0 || !WriteLabel(thread, limit)) return false;
  labels_[limit] = label;
  return true;
}

void OwnLimits::AddRuleset(pid_t thread, Nodes allowed) {
  const std::lock_guard lock(mutex_);
  const std::optional<rlim_t> current = ReadLabel(thread);
  if (!current && IsGone(thread)) return;
  const Label label = Find(current);
  KeepCommon(allowed, label.nodes);
  if (!Write(thread, current, {allowed, label.policy}) && !IsGone(thread))
    everyone_ = std::move(allowed);
}

bool OwnLimits::SetPolicy(pid_t thread, uint64_t policy) {
  const std::lock_guard lock(mutex_);
  const std::optional<rlim_t> current = ReadLabel(thread);
  return Write(thread, current, {Find(current).nodes, policy});
}

}  // namespace rdmashim::broker
