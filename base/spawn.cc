#include "base/spawn.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/signals.h"
#include "base/subreaper.h"
#include "base/unique_fd.h"

namespace rdmashim {
namespace {

constexpr int kVfork = CLONE_VM | CLONE_VFORK;  // while the parent waits

// The children make system calls only.
struct Job {
  using Stack = std::array<char, 16384>;

  const char* program;
  const char* const* argv;
  const char* const* envp;
  int inherited_fd;
  int report = -1;
  int error = 0;
  alignas(16) std::array<Stack, 2> stacks{};

  // Starts a child that sends no signal when it exits.
  int Clone(int (*function)(void*), size_t stack, int flags) {
    return clone(function, stacks[stack].end(), flags, this);
  }
};

int Exec(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  syscall(SYS_fcntl, job.inherited_fd, F_SETFD, 0);
  syscall(SYS_execve, job.program, job.argv, job.envp);
  job.error = errno;
  return 1;
}

int Spawn(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  if (job.Clone(Exec, 1, kVfork) < 0) job.error = errno;
  return 0;
}

// Returns the errno, or 0, as does SpawnBelowSubreaper.
int SpawnAndDisown(Job& job) {
  // A subreaper would adopt the orphan, and then wait for it.
  int reaps = 0;
  syscall(SYS_prctl, PR_GET_CHILD_SUBREAPER, &reaps);
  if (reaps != 0) syscall(SYS_prctl, PR_SET_CHILD_SUBREAPER, 0L);
  const int child = job.Clone(Spawn, 0, kVfork);
  if (child < 0) job.error = errno;
  if (child > 0) syscall(SYS_wait4, child, nullptr, __WCLONE, nullptr);
  if (reaps != 0) syscall(SYS_prctl, PR_SET_CHILD_SUBREAPER, 1L);
  return job.error;
}

int SpawnAndReap(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  Spawn(&job);
  if (job.error == 0) {
    BecomeSubreaper(job.report);
  } else {
    syscall(SYS_write, job.report, &job.error, sizeof job.error);
  }
  return 0;
}

int SpawnBelowSubreaper(Job& job) {
  std::array<int, 2> ends{};
  if (syscall(SYS_pipe2, ends.data(), O_CLOEXEC) != 0) return errno;
  const UniqueFd answer(ends[0]);
  {
    const UniqueFd report(ends[1]);
    job.report = report.get();
    if (job.Clone(SpawnAndReap, 0, 0) < 0) return errno;
  }
  // The end of the pipe says that the subreaper is harmless or gone.
  int error = 0;
  syscall(SYS_read, answer.get(), &error, sizeof error);
  return error;
}

}  // namespace

bool SpawnOrphan(const char* program, const char* const* argv, const char* const* envp,
                 int inherited_fd) {
  Job job{.program = program, .argv = argv, .envp = envp, .inherited_fd = inherited_fd};
  int error = 0;
  {
    const BlockedSignals blocked;
    error = syscall(SYS_getpid) == 1 ? SpawnBelowSubreaper(job) : SpawnAndDisown(job);
  }
  errno = error;
  return error == 0;
}

}  // namespace rdmashim
