#include "base/subreaper.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

// A signal handler stands for code that the program has got into the subreaper.
TEST(Subreaper, HoldsNoFdAndCanOnlyReap) {
  for (const bool kept : {false, true}) {
    const Scratch folder;
    static std::string mark;
    mark = folder.path() + "/mark";
    std::array<int, 2> ready{};
    std::array<int, 2> lifeline{};
    ASSERT_EQ(pipe(ready.data()) + pipe(lifeline.data()), 0);
    char byte = 0;
    const pid_t subreaper = fork();
    if (subreaper == 0) {
      std::ignore = signal(SIGUSR1, [](int) { _exit(mkdir(mark.c_str(), 0700)); });
      if (fork() == 0) {
        close(ready[1]);
        close(lifeline[1]);
        _exit(static_cast<int>(read(lifeline[0], &byte, 1)));
      }
      // Another copy, which BecomeSubreaper must find by itself.
      if (kept && dup2(ready[1], 500) == 500) BecomeSubreaper(ready[1]);
      close(ready[1]);
      _exit(wait(nullptr));
    }
    close(ready[1]);
    EXPECT_EQ(read(ready[0], &byte, 1), 0);
    kill(subreaper, SIGUSR1);
    int status = -1;
    waitpid(subreaper, &status, 0);
    EXPECT_EQ(status & ~WCOREFLAG, kept ? SIGSYS : 0);
    EXPECT_EQ(access(mark.c_str(), F_OK) == 0, !kept);
    for (const int fd : {ready[0], lifeline[0], lifeline[1]}) close(fd);
  }
}

}  // namespace
}  // namespace rdmashim::test
