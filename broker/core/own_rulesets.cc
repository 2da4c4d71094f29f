#include "broker/core/own_rulesets.h"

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

void KeepCommon(OwnRulesets::Nodes& nodes, const std::optional<OwnRulesets::Nodes>& other) {
  if (other) std::erase_if(nodes, [&](dev_t number) { return !other->contains(number); });
}

}  // namespace

std::optional<OwnRulesets::Nodes> OwnRulesets::Find(std::optional<rlim_t> label) const {
  if (!label) return Nodes();
  const auto found = labels_.find(*label);
  if (found == labels_.end()) return everyone_;
  Nodes nodes = found->second;
  KeepCommon(nodes, everyone_);
  return nodes;
}

std::optional<OwnRulesets::Nodes> OwnRulesets::Of(pid_t thread) {
  const std::lock_guard lock(mutex_);
  return labels_.empty() ? everyone_ : Find(ReadLabel(thread));
}

void OwnRulesets::Add(pid_t thread, Nodes allowed) {
  const std::lock_guard lock(mutex_);
  const std::optional<rlim_t> current = ReadLabel(thread);
  if (!current && IsGone(thread)) return;
  KeepCommon(allowed, Find(current));
  // A hard limit can only be lowered. Domains that allow the same share a label, so there are few.
  constexpr rlim_t kHighest = INT64_MAX;
  rlim_t label = std::min(current.value_or(0), kHighest);
  while (label != 0 && (labels_.contains(label) ? labels_[label] != allowed : label == current))
    --label;
  if (label != 0 && WriteLabel(thread, label)) {
    labels_[label] = std::move(allowed);
  } else if (!IsGone(thread)) {
    everyone_ = std::move(allowed);
  }
}

}  // namespace rdmashim::broker
