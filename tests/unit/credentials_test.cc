// What Credentials reads of another process.
#include "base/credentials.h"

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"

namespace rdmashim::test {
namespace {

bool BecomesZombie(pid_t process) {
  for (int tries = 0; tries < 10'000; ++tries, usleep(1000)) {
    const auto status = ReadWholeFile(absl::StrCat("/proc/", process, "/status"));
    if (absl::StrContains(status.value_or(""), "(zombie)")) return true;
  }
  return false;
}

TEST(Credentials, CountFiltersAndShowAnExitOnlyAfterTheLastThread) {
  const Credentials own = Credentials::Read(getpid()).value();
  EXPECT_FALSE(own.exited);
  EXPECT_TRUE(own.shares_pids);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    const sock_fprog program = {1, &allow};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
    std::thread(pause).detach();
    std::ignore = raise(SIGSTOP);
    syscall(SYS_exit, 0);
  }
  waitpid(child, nullptr, WUNTRACED);
  EXPECT_EQ(Credentials::Read(child).value().seccomp_filters, own.seccomp_filters + 1);
  kill(child, SIGCONT);
  EXPECT_TRUE(BecomesZombie(child));
  EXPECT_FALSE(Credentials::Read(child).value().exited);
  kill(child, SIGKILL);
  siginfo_t ended{};
  waitid(P_PID, static_cast<id_t>(child), &ended, WEXITED | WNOWAIT);
  EXPECT_TRUE(Credentials::Read(child).value().exited);
  waitpid(child, nullptr, 0);
}

}  // namespace
}  // namespace rdmashim::test
