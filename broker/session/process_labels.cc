#include "broker/session/process_labels.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "base/credentials.h"
#include "base/threads.h"

namespace rdmashim::broker {
namespace {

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

void KeepCommon(ProcessLabels::Nodes& nodes, const std::optional<ProcessLabels::Nodes>& other) {
  if (other) std::erase_if(nodes, [&](dev_t number) { return !other->contains(number); });
}

}  // namespace

ProcessLabels::Label ProcessLabels::Find(const absl::StatusOr<rlim_t>& limit) const {
  const auto found = labels_.find(limit.value_or(0));
  if (!limit.ok() || (found == labels_.end() && IsSpent(*limit))) return {Nodes(), kEndedLaunch};
  Label label = found == labels_.end() ? Label() : found->second;
  if (!label.nodes) label.nodes = everyone_;
  if (label.nodes) KeepCommon(*label.nodes, everyone_);
  return label;
}

ProcessLabels::Label ProcessLabels::Of(pid_t thread) {
  if (!any_) return {};
  const absl::StatusOr<rlim_t> limit = control::LabelOf(thread);
  const MutexLock lock(mutex_);
  return Find(limit);
}

// A hard limit can only be lowered, and in a voluntary sandbox must go on naming that sandbox.
// Processes with the same limits share a label, so there are few.
bool ProcessLabels::Write(pid_t thread, rlim_t current, const Label& label) {
  any_ = true;
  const bool voluntary = control::IsOfJob(current);
  const rlim_t top = voluntary ? current : std::min(current, kHighest);
  const rlim_t bottom = voluntary ? current - current % control::kLabelsOfSandbox : 0;
  for (const auto& [limit, known] : labels_) {
    if (bottom < limit && limit <= top && known == label) return WriteLabel(thread, limit);
  }
  rlim_t limit = voluntary ? top : std::min(top, next_);
  while (limit != bottom && (limit == current || labels_.contains(limit))) --limit;
  if (limit == bottom || !WriteLabel(thread, limit)) return false;
  if (!voluntary && top >= next_) next_ = limit - 1;
  labels_[limit] = label;
  return true;
}

void ProcessLabels::AddRuleset(pid_t thread, Nodes allowed) {
  const MutexLock lock(mutex_);
  const absl::StatusOr<rlim_t> current = control::LabelOf(thread);
  if (!current.ok() && IsGone(thread)) return;
  const Label label = Find(current);
  KeepCommon(allowed, label.nodes);
  if (!Write(thread, current.value_or(0), {allowed, label.launch}) && !IsGone(thread))
    everyone_ = std::move(allowed);
  ++changes_;
}

bool ProcessLabels::SetLaunch(pid_t thread, uint64_t launch) {
  const MutexLock lock(mutex_);
  const absl::StatusOr<rlim_t> current = control::LabelOf(thread);
  const bool is_written = Write(thread, current.value_or(0), {Find(current).nodes, launch});
  ++changes_;
  return is_written;
}

void ProcessLabels::Retire(uint64_t launch) {
  const MutexLock lock(mutex_);
  // A label that is not spent stays, and names a launch that no longer exists.
  for (auto one = labels_.begin(); one != labels_.end();)
    one = one->second.launch == launch && IsSpent(one->first) ? labels_.erase(one) : std::next(one);
  ++changes_;
}

}  // namespace rdmashim::broker
