// Another thread's credentials. A process may have given up rights since the sandbox began, and the
// broker must not use its own on that process's behalf.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmashim {

// Read from /proc by thread id, which may have gone to another thread meanwhile. So check
// afterwards that the thread's notification is still pending.
struct Credentials {
  static absl::StatusOr<Credentials> Read(pid_t thread);

  // Runs `work` with no rights to files but the caller's. Returns whether it ran.
  [[nodiscard]] bool Impersonate(const std::function<void()>& work) const;

  pid_t process = 0;
  pid_t parent = 0;
  uid_t fsuid = 0;
  gid_t fsgid = 0;
  std::vector<gid_t> groups;
  uint64_t capabilities = 0;  // effective; none if it has a user namespace of its own
  int seccomp_filters = 0;
  bool exited = false;       // a zombie or dead, and its process has no other thread
  bool shares_pids = false;  // it is in the pid namespace of the broker's /proc
};

// Whether the broker has a capability that `thread` lacks.
bool OnlyBrokerHas(int capability, pid_t thread);

bool HasThread(pid_t process, pid_t thread);
// Whether the thread has gone. A zombie has not.
bool IsGone(pid_t thread);

}  // namespace rdmashim
