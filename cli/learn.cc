#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/exec.h"
#include "base/failure.h"
#include "base/json.h"
#include "base/printable.h"
#include "broker/configure.h"
#include "cli/run.h"
#include "policy/reader.h"
#include "sandbox/enter.h"

namespace rdmashim::cli {
namespace {

namespace fs = std::filesystem;

// Returns the command's status once it, all that it left running, and the broker have ended. If it
// cannot be started, that is said, and a byte is written to `failure`.
int RunToTheEnd(const broker::Options& options, const std::vector<std::string>& command,
                int failure) {
  // The terminal's signals reach the command by themselves, and what it did until then is worth
  // keeping.
  sigset_t handled;
  sigset_t before;
  sigemptyset(&handled);
  for (const int signal : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGHUP}) sigaddset(&handled, signal);
  sigprocmask(SIG_BLOCK, &handled, &before);
  std::ignore = signal(SIGCHLD, SIG_DFL);
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  pid_t child = fork();
  if (child <= 0) {
    sigprocmask(SIG_SETMASK, &before, nullptr);
    const int status = child < 0 ? Fail(absl::ErrnoToStatus(errno, "fork"))
                                 : Run(options, sandbox::Named::kAnew, command);
    std::ignore = write(failure, "", 1);
    if (child < 0) return status;
    _exit(status);
  }
  int result = kFailureStatus;
  while (true) {
    int status = 0;
    const pid_t ended = waitpid(-1, &status, WNOHANG | __WALL);
    if (ended < 0) return result;
    if (ended == child) {
      result = ShellStatus(status);
      child = -1;
    }
    if (ended != 0) continue;
    const int signal = sigwaitinfo(&handled, nullptr);
    if (signal == SIGCHLD || signal < 0) continue;
    if (child < 0) return result;  // the user will not wait for what the command left running
    if (signal == SIGTERM || signal == SIGHUP) kill(child, signal);
  }
}

// The start of the file. It is a policy by itself, under which the command runs.
absl::StatusOr<std::string> Heading(const std::vector<std::string>& accept,
                                    const std::vector<std::string>& command) {
  const std::string line = accept.empty() ? "" : "accept = " + Dump(accept) + "\n";
  if (absl::Status status = policy::ParsePolicy(line, "--accept").status(); !status.ok()) {
    return status;
  }
  return absl::StrCat("# The tightest policy that allows one run of:\n#   ",
                      Printable(absl::StrJoin(command, " ")), "\n", line);
}

}  // namespace

int Learn(const std::string& output, const std::vector<std::string>& accept,
          const std::vector<std::string>& command) {
  if (sandbox::IsConfined()) {
    return Fail("already in a sandbox, whose policy would hide needs; learn outside it");
  }

  const absl::StatusOr<std::string> heading = Heading(accept, command);
  if (!heading.ok()) return Fail(heading.status());
  // Beside the output, so that an older policy there is replaced whole or not at all.
  std::string draft = fs::absolute(output).native() + ".XXXXXX";
  const UniqueFd file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file || fs::is_directory(output)) {
    if (file) unlink(draft.c_str());
    return Fail(absl::StrCat("cannot write ", output, ": ", strerror(file ? EISDIR : errno),
                             "; give -o a writable file"));
  }
  const absl::Cleanup remove_draft = [&] { unlink(draft.c_str()); };
  const mode_t mask = umask(0);
  umask(mask);
  fchmod(file.get(), 0666 & ~mask);
  std::ignore = write(file.get(), heading->data(), heading->size());

  unsetenv("RDMASHIM_POLICY");
  const UniqueFd failure(memfd_create("failure", MFD_CLOEXEC));
  const int status =
      RunToTheEnd({.policy = accept.empty() ? "" : draft, .learn = draft}, command, failure.get());
  if (lseek(failure.get(), 0, SEEK_END) > 0) return status;

  // The broker writes gpu.dmabuf last. Without this check, a file that was cut short would be
  // installed as the policy.
  const absl::StatusOr<policy::Policy> learnt =
      policy::ParsePolicy(policy::ReadPolicyText(draft).value_or(""), draft);
  if (!learnt.ok() || !(*learnt)[policy::Key::kDmabuf].set_in_file) {
    return Fail(
        "nothing was learnt: the broker was killed, the sandbox still runs, or the disk is full");
  }
  if (rename(draft.c_str(), output.c_str()) != 0) {
    return Fail(absl::ErrnoToStatus(errno, "cannot write " + output));
  }
  if (status != 0) {
    Log(LogLevel::kWarn, absl::StrCat("the command ended with status ", status, ", so ", output,
                                      " may allow less than a whole run needs"));
  }
  return status;
}

}  // namespace rdmashim::cli
