#include "sandbox/spawn.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "sandbox/signals.h"

namespace rdmashim::sandbox {
namespace {

// Both children borrow the caller's memory while it waits, and make system calls only.
struct Job {
  using Stack = std::array<char, 16384>;

  const char* program;
  const char* const* argv;
  const char* const* envp;
  int inherited_fd;
  int error;
  alignas(16) std::array<Stack, 2> stacks;

  // With no exit signal.
  int Clone(int (*function)(void*), size_t stack) {
    return clone(function, stacks[stack].end(), CLONE_VM | CLONE_VFORK, this);
  }
};

int Exec(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  syscall(SYS_fcntl, job.inherited_fd, F_SETFD, 0);
  syscall(SYS_execve, job.program, job.argv, job.envp);
  job.error = errno;
  return 1;
}

int SpawnAndExit(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  if (job.Clone(Exec, 1) < 0) job.error = errno;
  return 0;
}

}  // namespace

bool SpawnOrphan(const char* program, const char* const* argv, const char* const* envp,
                 int inherited_fd) {
  Job job{program, argv, envp, inherited_fd, 0, {}};
  {
    const BlockedSignals blocked;
    // A subreaper would adopt the orphan, and then wait for it.
    int reaps = 0;
    syscall(SYS_prctl, PR_GET_CHILD_SUBREAPER, &reaps);
    if (reaps != 0) syscall(SYS_prctl, PR_SET_CHILD_SUBREAPER, 0L);
    const int child = job.Clone(SpawnAndExit, 0);
    if (child < 0) job.error = errno;
    if (child > 0) syscall(SYS_wait4, child, nullptr, __WCLONE, nullptr);
    if (reaps != 0) syscall(SYS_prctl, PR_SET_CHILD_SUBREAPER, 1L);
  }
  errno = job.error;
  return job.error == 0;
}

}  // namespace rdmashim::sandbox
