#include "base/daemonize.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/limits.h"
#include "base/proc_folder.h"

namespace rdmashim {

void PointAtNull(int fd) {
  UniqueFd null(open("/dev/null", O_RDWR));
  if (null.get() == fd) {
    null.release();
  } else {
    dup2(null.get(), fd);
  }
}

void FillStandardFds() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) PointAtNull(fd);
  }
}

UniqueFd TakeOverStandardFds(UniqueFd channel) {
  if (channel.get() <= STDERR_FILENO) {
    channel = UniqueFd(fcntl(channel.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  }
  FillStandardFds();
  return channel;
}

std::vector<int> OpenFdsBut(std::initializer_list<int> kept) {
  std::vector<int> fds;
  ForEachNumber("/proc/self/fd", [&](int fd) { fds.push_back(fd); });
  // The listing has its own fd too, which is closed by now.
  std::erase_if(fds, [&](int fd) {
    return fd <= STDERR_FILENO || std::ranges::count(kept, fd) != 0 || fcntl(fd, F_GETFD) < 0;
  });
  return fds;
}

void Detach(const std::vector<int>& inherited) {
  for (const int fd : inherited) close(fd);
  PointAtNull(STDIN_FILENO);
  PointAtNull(STDOUT_FILENO);
  std::ignore = chdir("/");
}

absl::StatusOr<pid_t> ForkUnderResumingParent(void (*clean_up)()) {
  std::ignore = signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t broker = fork();
  if (broker == 0) return parent;
  if (broker < 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the broker cannot fork: ", strerror(errno), LimitRemedy(errno)));
  }
  std::ignore = chdir("/");
  syscall(SYS_close_range, 0, ~0U, 0);
  prctl(PR_SET_NAME, "rdmashim-minder");
  prctl(PR_SET_DUMPABLE, 0);
  int status = 0;
  while (TEMP_FAILURE_RETRY(waitpid(broker, &status, WUNTRACED)) == broker && WIFSTOPPED(status)) {
    kill(broker, SIGCONT);
  }
  if (WIFSIGNALED(status) && clean_up != nullptr) clean_up();
  _exit(0);
}

void RaiseLimits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_FSIZE, RLIMIT_AS, RLIMIT_DATA, RLIMIT_CPU,
                              RLIMIT_STACK, RLIMIT_NPROC, RLIMIT_SIGPENDING, RLIMIT_RTTIME}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
  // Without a size of its own, each thread's stack would be as large as `ulimit -s` was.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{1} << 20);
  pthread_setattr_default_np(&attributes);
}

void AvoidStarving() {
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, &all);
  sched_param priority{};
  if (sched_getparam(0, &priority) != 0 || priority.sched_priority == 0) return;
  ++priority.sched_priority;
  sched_setparam(0, &priority);  // if the limit allows
}

absl::Status Harden(uint64_t dropped_capabilities) {
  if (!DropCapabilities(dropped_capabilities) || prctl(PR_SET_DUMPABLE, 0) != 0) {
    return absl::ErrnoToStatus(errno, "the broker cannot give up privileges");
  }
  return absl::OkStatus();
}

}  // namespace rdmashim
