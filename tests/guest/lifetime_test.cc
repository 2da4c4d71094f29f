// Memory is the program's, and the broker keeps nothing alive.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "base/fd_passing.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"

namespace rdmashim::test {
namespace {

using std::chrono::seconds;

RDMASHIM_GUEST_SUITE(Lifetime);

constexpr size_t kMiB = 1 << 20;
constexpr long kPinnedPages = 32 * kMiB / 4096;

// With a limit the ledger holds files too, so each of these runs with and without one.
constexpr std::array<const char*, 2> kPolicies = {"", "rdma.limits.pds = 100"};

ibv_mr* Pin(ibv_pd* pd, size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return ibv_reg_mr(pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
}

// Over the whole guest. Each CPU holds back a hundred or so pages from the sum.
long PinnedPages() {
  const std::string counters = ReadFile("/proc/vmstat");
  const auto read = [&](const std::string& name) {
    return std::stol(counters.substr(counters.find(name) + name.size()));
  };
  return read("nr_foll_pin_acquired") - read("nr_foll_pin_released");
}

TEST_P(Lifetime, PinnedMemoryIsChargedToTheProgram) {
  NativeAndConfined("", [](bool confined) {
    ibv_mr* region = Pin(ibv_alloc_pd(OpenDevice()), 8 * kMiB);
    EXPECT_EQ(StatusField("VmPin"), 8192);
    EXPECT_TRUE(!confined || StatusField("VmPin", std::to_string(OwnBroker())) == 0);
    EXPECT_EQ(ibv_dereg_mr(region), 0);
    EXPECT_EQ(StatusField("VmPin"), 0);
  });
}

TEST_P(Lifetime, TheProgramsOwnMemlockLimitApplies) {
  NativeAndConfined("", [](bool /*confined*/) {
    const rlimit limit = {8 * kMiB, 8 * kMiB};  // the broker's stays unlimited
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    EXPECT_EQ(ErrorOf(Pin(pd, 8 * kMiB)), 0);
    EXPECT_EQ(ErrorOf(Pin(pd, 4096)), IsRoot() ? 0 : ENOMEM);  // root has CAP_IPC_LOCK
  });
}

TEST_P(Lifetime, ARegistrationOverUlimitFailsAndNamesMemlock) {
  const Outcome outcome = NativeAndConfined(
      "",
      [](bool /*confined*/) {
        EXPECT_EQ(ErrorOf(Pin(ibv_alloc_pd(OpenDevice()), 64 * kMiB)), IsRoot() ? 0 : ENOMEM);
      },
      {.before_exec = [] {
        const rlimit limit = {8 * kMiB, 8 * kMiB};
        setrlimit(RLIMIT_MEMLOCK, &limit);
      }});
  EXPECT_EQ(outcome.err.find("memlock limit is 8192 KiB") != std::string::npos, !IsRoot())
      << outcome;
}

TEST_P(Lifetime, MlockallDoesNotLockTheShimsMemory) {
  NativeAndConfined("", [](bool /*confined*/) {
    ASSERT_EQ(mlockall(MCL_FUTURE), 0);
    EXPECT_EQ(ErrorOf(open(kNode0, O_RDWR)), 0);
    EXPECT_LT(StatusField("VmLck"), 512) << "KiB";
  });
}

TEST_P(Lifetime, ClosingReleasesPinnedMemoryAtOnce) {
  const std::vector<std::function<void(int)>> ways = {
      [](int fd) { close(fd); },
      [](int fd) { dup2(STDIN_FILENO, fd); },
      [](int fd) { dup3(STDIN_FILENO, fd, 0); },
      [](int fd) { close_range(fd, fd, 0); },
      [](int fd) { closefrom(fd); },
  };
  for (const char* policy : kPolicies) {
    NativeAndConfined(policy, [&](bool /*confined*/) {
      for (const auto& close_it : ways) {
        ibv_context* context = OpenDevice();
        Pin(ibv_alloc_pd(context), kMiB);
        EXPECT_EQ(StatusField("VmPin"), 1024);
        close_it(context->cmd_fd);
        EXPECT_EQ(StatusField("VmPin"), 0);
      }
    });
  }
}

TEST_P(Lifetime, ExitKillAndExecReleasePinnedMemoryWithinASecond) {
  const std::vector<std::function<void()>> ends = {
      [] { _exit(0); },
      [] { std::ignore = raise(SIGKILL); },
      [] { execlp("sleep", "sleep", "60", nullptr); },
  };
  for (const char* policy : kPolicies) {
    // The parent stays, so the broker does too.
    Confined(policy, [&] {
      for (const auto& end : ends) {
        const long before = PinnedPages();
        const pid_t child = fork();
        if (child == 0) {
          Pin(ibv_alloc_pd(OpenDevice()), 32 * kMiB);
          std::ignore = raise(SIGSTOP);
          end();
        }
        waitpid(child, nullptr, WUNTRACED);
        EXPECT_GT(PinnedPages() - before, kPinnedPages * 3 / 4);
        kill(child, SIGCONT);
        EXPECT_TRUE(
            Eventually([&] { return PinnedPages() - before < kPinnedPages / 4; }, seconds(1)));
        kill(child, SIGKILL);
        waitpid(child, nullptr, 0);
      }
    });
  }
}

TEST_P(Lifetime, AContextOutlivesTheFdThatOpenedIt) {
  for (const char* policy : kPolicies) {
    NativeAndConfined(policy, [](bool /*confined*/) {
      ibv_context* context = OpenDevice();
      const auto move_to = [&](int fd) {
        ibv_mr* region = Pin(ibv_alloc_pd(context), kMiB);
        close(std::exchange(context->cmd_fd, fd));
        EXPECT_EQ(StatusField("VmPin"), 1024);
        EXPECT_EQ(ibv_dereg_mr(region), 0);  // this runs in the broker
        EXPECT_EQ(StatusField("VmPin"), 0);
      };
      move_to(dup(context->cmd_fd));
      move_to(fcntl(context->cmd_fd, F_DUPFD, 200));

      std::array<int, 2> pair{};
      socketpair(AF_UNIX, SOCK_DGRAM, 0, pair.data());
      char byte = 0;
      UniqueFd received;
      SendWithFd(pair[0], &byte, 1, context->cmd_fd);
      ReceiveWithFd(pair[1], &byte, 1, received);
      move_to(received.release());
    });
  }
}

TEST_P(Lifetime, AForkedChildUsesItsParentsContext) {
  NativeAndConfined("", [](bool /*confined*/) {
    ibv_context* context = OpenDevice();
    ibv_pd* pd = ibv_alloc_pd(context);
    InChild([&] {
      EXPECT_EQ(ibv_dereg_mr(Pin(pd, kMiB)), 0);
      EXPECT_EQ(ibv_dealloc_pd(ibv_alloc_pd(context)), 0);
      close(context->cmd_fd);
    });
    EXPECT_EQ(ibv_dealloc_pd(pd), 0);
  });
}

TEST_P(Lifetime, ANumberReusedBehindTheShimsBackIsNotMistakenForTheDevice) {
  NativeAndConfined("", [](bool /*confined*/) {
    const int fd = OpenDevice()->cmd_fd;
    ibv_context* other = OpenDevice("rxe1");
    ibv_pd* pd = ibv_alloc_pd(other);
    syscall(SYS_dup3, std::exchange(other->cmd_fd, fd), fd, 0);
    EXPECT_EQ(ibv_dealloc_pd(pd), 0);

    syscall(SYS_dup3, open("file", O_CREAT | O_TRUNC | O_WRONLY, 0600), fd, 0);
    EXPECT_EQ(write(fd, "plain text", 10), 10);
    EXPECT_EQ(ReadFile("file"), "plain text");
  });
}

TEST_P(Lifetime, ClosingAChannelFreesItsPort) {
  NativeAndConfined("", [](bool /*confined*/) {
    for (int round = 0; round < 3; ++round) {
      rdma_event_channel* channel = rdma_create_event_channel();
      EXPECT_EQ(rdma_bind_addr(CreateId(channel), SocketAddress(kAddress0, 7000).get()), 0);
      rdma_destroy_event_channel(channel);
    }
  });
}

TEST_P(Lifetime, TheBrokerKeepsNothingOfProcessesThatHaveGone) {
  Confined("", [] {
    // The size of its fd table is visible even though it is not dumpable.
    const auto broker_fds = [] {
      struct stat folder {};
      stat(("/proc/" + std::to_string(OwnBroker()) + "/fd").c_str(), &folder);
      return folder.st_size;
    };
    const auto before = broker_fds();
    ASSERT_GT(before, 0);
    for (int round = 0; round < 20; ++round) {
      InChild([] {
        EXPECT_EQ(Loopback().RoundTrip("one"), "one");
        rdma_create_event_channel();
      });
    }
    EXPECT_TRUE(Eventually([&] { return broker_fds() <= before; }, seconds(2))) << broker_fds();
  });
}

TEST_P(Lifetime, TheBrokerExitsWithTheLastProcessAndNotBefore) {
  const Scratch shared;
  const std::string go = shared.path() + "/go";
  const std::string result = shared.path() + "/result";
  const std::string script = "(until [ -e " + go + " ]; do sleep 0.1; done; ibv_devinfo >" +
                             result + ") >/dev/null 2>&1 &";
  Child job({.argv = {"sh", "-c", script}, .user = GetParam(), .policy = ""});
  EXPECT_EQ(job.Wait().status, 0);
  EXPECT_NE(FindBroker(job.policy_path()), 0);

  std::ignore = shared.Write("go", "");
  EXPECT_TRUE(Eventually([&] { return FindBroker(job.policy_path()) == 0; }));
  EXPECT_THAT(ReadFile(result), testing::HasSubstr("PORT_ACTIVE"));
}

TEST_P(Lifetime, TheBrokerIsNoChildAndLeavesNoFd) {
  NativeAndConfined("", [](bool confined) {
    EXPECT_EQ(ErrorOf(waitpid(-1, nullptr, __WALL | WNOHANG)), ECHILD);
    EXPECT_EQ(open(kNode0, O_RDWR), 3);
    EXPECT_EQ(open("/dev/null", O_RDWR), 4);
    if (!confined) return;
    // A scheduler signals the whole job, and the program may still want to save its state.
    for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) kill(OwnBroker(), signal);
    EXPECT_EQ(Loopback().RoundTrip("alive"), "alive");
  });
}

RDMASHIM_ROOT_SUITE(JobLifetime);

// Slurm closes a prolog's standard fds. The arguments are those that the plug-in gives.
TEST_P(JobLifetime, ABrokerThatBeganWithoutStandardFdsIsNotTakenForDead) {
  const std::string command = Built("rdmashim") + " slurm -- ";
  const HostChange job(command + "prolog 7 contained qos=normal SLURM_JOB_USER=root " +
                           "SLURM_JOB_UID=0 <&- >&- 2>&-",
                       command + "epilog 7; " + Built("rdmashim") + " guard --lift");
  const Json status = Json::parse(Shell(Built("rdmashim") + " status --json"));
  EXPECT_EQ(status["sandboxes"].size(), 1);
  EXPECT_THAT(status["dead_sandboxes"], testing::IsEmpty());
}

}  // namespace
}  // namespace rdmashim::test
