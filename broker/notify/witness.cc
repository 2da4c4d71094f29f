#include "broker/notify/witness.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "base/credentials.h"
#include "base/proc_folder.h"
#include "broker/notify/fd_limit.h"

namespace rdmashim::broker {
namespace {

// Anyone may open this file, and it is the cheapest to read.
UniqueFd OpenFileOf(pid_t process, pid_t thread) {
  UniqueFd file(open(absl::StrCat("/proc/", process, "/task/", thread, "/oom_score_adj").c_str(),
                     O_RDONLY | O_CLOEXEC));
  return MayKeep(file.get()) ? std::move(file) : UniqueFd();
}

}  // namespace

Witness::Witness(pid_t process, pid_t thread)
    : process_(process), thread_(thread), file_(OpenFileOf(process, thread)) {}

// IsAlive comes last: if the witness still lives, neither id can have been reused before.
bool Witness::VouchesFor(pid_t caller) const {
  return (caller == process_ || caller == thread_ || HasThread(process_, caller)) && IsAlive();
}

bool Witness::IsAlive() const {
  char digit = 0;
  return pread(file_.get(), &digit, 1, 0) == 1;
}

std::shared_ptr<const Witness> Witnesses::Find() {
  constexpr unsigned kMissesPerListing = 64;
  const MutexLock lock(mutex_);
  if (current_ && current_->IsAlive()) return current_;
  current_ = nullptr;
  if (misses_++ % kMissesPerListing != 0) return nullptr;
  // The oldest is listed first, and is the likeliest to last.
  ForEachNumber(absl::StrCat("/proc/", process_, "/task").c_str(), [this](pid_t thread) {
    mutex_.AssertHeld();
    if (!current_ && thread != process_) current_ = std::make_shared<Witness>(process_, thread);
  });
  return current_;
}

}  // namespace rdmashim::broker
