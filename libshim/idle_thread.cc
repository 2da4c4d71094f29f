#include "libshim/idle_thread.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>

#include <cstdio>
#include <tuple>

#include "base/signals.h"
#include "libshim/result.h"

namespace rdmashim::shim {

IdleThread::IdleThread() {
  // It shares its maker's errno, which it changes only once it has been told to end.
  const auto wait = [](void* may_end) {
    while (*static_cast<std::atomic<uint32_t>*>(may_end) == 0) {
      syscall(SYS_futex, may_end, FUTEX_WAIT_PRIVATE, 0, nullptr);
    }
    return 0;
  };
  constexpr int kFlags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD |
                         CLONE_SYSVSEM | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
  const BlockedSignals blocked;
  clone(wait, stack_.end(), kFlags, &may_end_, &id_, nullptr, &id_);
}

IdleThread::~IdleThread() {
  may_end_ = 1;
  Syscall(SYS_futex, &may_end_, FUTEX_WAKE_PRIVATE, 1);
  for (pid_t id = 0; (id = id_) != 0;) Syscall(SYS_futex, &id_, FUTEX_WAIT, id, nullptr);
}

UniqueFd IdleThread::OpenMaps() const {
  std::array<char, 48> path;
  std::ignore = snprintf(path.data(), path.size(), "/proc/self/task/%d/maps", id_.load());
  return UniqueFd(Syscall(SYS_openat, AT_FDCWD, path.data(), O_RDONLY | O_CLOEXEC));
}

}  // namespace rdmashim::shim
