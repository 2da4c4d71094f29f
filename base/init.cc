#include "base/init.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/exec.h"
#include "base/failure.h"

namespace rdmashim {

int Supervise(const std::vector<std::string>& command) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &before);
  std::ignore = signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child < 0) return Fail(absl::ErrnoToStatus(errno, "fork"));
  if (child == 0) {
    // In its own process group, the child gets a terminal's signal once, and not again from its
    // parent.
    setpgid(0, 0);
    for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) tcsetpgrp(fd, getpid());
    sigprocmask(SIG_SETMASK, &before, nullptr);
    _exit(Exec(command));
  }
  while (true) {
    const int signal = sigwaitinfo(&all, nullptr);
    if (signal > 0 && signal != SIGCHLD) kill(child, signal);
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG | WUNTRACED | __WALL)) > 0;) {
      if (ended != child) continue;
      if (!WIFSTOPPED(status)) return ShellStatus(status);
      // No shell stands above to resume it after a Ctrl-Z, which as PID 1 it would have ignored.
      if (WSTOPSIG(status) == SIGTSTP) kill(-child, SIGCONT);
    }
  }
}

}  // namespace rdmashim
