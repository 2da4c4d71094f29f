// Many threads and processes, commands that block, and signals.
#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <latch>
#include <thread>

#include "protocol/window.h"
#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/requests.h"

namespace rdmashim::test {
namespace {

using namespace std::chrono_literals;

RDMASHIM_GUEST_SUITE(Concurrency);
RDMASHIM_GUEST_SUITE(ConcurrencyRaces);
RDMASHIM_ROOT_SUITE(RootConcurrency);

// Commands of both kinds: creates run in the caller, and destroys in the broker.
void Churn(ibv_context* context, int rounds) {
  std::array<char, 64> buffer{};
  for (int round = 0; round < rounds; ++round) {
    ibv_pd* pd = ibv_alloc_pd(context);
    ASSERT_EQ(ErrorOf(pd), 0);
    ibv_mr* region = ibv_reg_mr(pd, buffer.data(), buffer.size(), IBV_ACCESS_LOCAL_WRITE);
    ASSERT_EQ(ErrorOf(region), 0);
    ASSERT_EQ(ibv_dereg_mr(region), 0);
    ASSERT_EQ(ibv_dealloc_pd(pd), 0);
  }
}

TEST_P(ConcurrencyRaces, MoreThreadsThanSlotsInSeveralProcesses) {
  Confined("", [] {
    ibv_context* shared = OpenDevice();
    const auto work = [&] {
      constexpr int kThreads = 2 * protocol::kSlots;
      std::latch all_busy(kThreads);
      std::vector<std::jthread> threads;
      threads.reserve(kThreads);
      for (int i = 0; i < kThreads; ++i) {
        threads.emplace_back([&] {
          all_busy.arrive_and_wait();
          Churn(shared, Rounds(2, 10));
        });
      }
    };
    std::vector<pid_t> children;
    for (int i = 0; i < 3; ++i) {
      children.push_back(fork());
      if (children.back() != 0) continue;
      work();
      _exit(HasFailure() ? 1 : 0);
    }
    work();
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  });
}

TEST_P(Concurrency, ThreadsThatWaitForEventsStallNothing) {
  NativeAndConfined("", [](bool /*confined*/) {
    std::vector<rdma_cm_id*> ids;
    std::vector<std::jthread> waiters;
    for (size_t i = 0; i < 2 * protocol::kSlots; ++i) {
      rdma_event_channel* channel = rdma_create_event_channel();
      ids.push_back(CreateId(channel));
      waiters.emplace_back(
          [channel] { EXPECT_EQ(NextEvent(channel), RDMA_CM_EVENT_ADDR_RESOLVED); });
    }
    Churn(OpenDevice(), 20);
    for (rdma_cm_id* id : ids) {
      EXPECT_EQ(rdma_resolve_addr(id, nullptr, SocketAddress(kAddress0, 7002).get(), 5000), 0);
    }
  });
}

TEST_P(Concurrency, ACommandBlockedInTheBrokerStallsNothing) {
  // Nothing answers ARP on the guest's dummy link, so modify_qp waits out its neighbour look-up.
  const HostChange arp("ip link set rd0 arp on", "ip link set rd0 arp off");
  Confined("", [] {
    Loopback pair;
    std::atomic<int> failed = 0;
    std::vector<std::jthread> blocked;
    for (int i = 0; i < 6; ++i) {
      ibv_qp* qp = CreateQp(pair.pd, pair.cq);
      ASSERT_EQ(MoveToInit(qp), 0);
      blocked.emplace_back(
          [&failed, qp] { failed += MoveToRtr(qp, 1, "192.0.2.77") != 0 ? 1 : 0; });
    }
    std::this_thread::sleep_for(100ms);
    Churn(pair.context, 5);
    EXPECT_EQ(failed, 0) << "the blocked commands ended first";
    blocked.clear();
    EXPECT_EQ(failed, 6);
  });
}

TEST_P(RootConcurrency, ACommandBlockedInTheCallerStallsNothing) {
  // Only a process with CAP_SYS_PTRACE, or on a host set like this, can hold up the kernel's
  // faults.
  const HostChange faults("sysctl vm.unprivileged_userfaultfd=1",
                          "sysctl vm.unprivileged_userfaultfd=0");
  Confined("", [] {
    ibv_context* context = OpenDevice();
    void* page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const auto faults = static_cast<int>(syscall(SYS_userfaultfd, 0));
    uffdio_api api{.api = UFFD_API, .features = 0, .ioctls = 0};
    uffdio_register range{
        {reinterpret_cast<uintptr_t>(page), 4096}, UFFDIO_REGISTER_MODE_MISSING, 0};
    ASSERT_EQ(ioctl(faults, UFFDIO_API, &api) | ioctl(faults, UFFDIO_REGISTER, &range), 0);

    const std::jthread blocked([&] {
      AllocPd request;
      request.ioctl.attrs[2].data = range.range.start;  // where the kernel writes the handle
      EXPECT_EQ(ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, &request.ioctl), 0);
    });
    uffd_msg fault{};
    ASSERT_EQ(read(faults, &fault, sizeof fault), sizeof fault);
    Churn(context, 5);
    close(faults);
  });
}

std::atomic<int> ticks = 0;

void StartTimer(int flags, long microseconds, int signal = SIGALRM) {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { ++ticks; };
  action.sa_flags = flags;
  sigaction(signal, &action, nullptr);
  sigevent event{};
  event.sigev_signo = signal;
  timer_t timer{};
  const itimerspec repeating = {{0, microseconds * 1000}, {0, microseconds * 1000}};
  ASSERT_EQ(
      timer_create(CLOCK_MONOTONIC, &event, &timer) | timer_settime(timer, 0, &repeating, nullptr),
      0);
}

// A create that ran twice would leave an object over, and a destroy that ran twice would fail.
TEST_P(ConcurrencyRaces, SignalsNeitherFailNorRepeatCommands) {
  // The shim does not hold SIGHUP back.
  for (const std::pair<int, int>& timer :
       {std::pair(0, SIGALRM), {SA_RESTART, SIGALRM}, {0, SIGHUP}}) {
    Confined("rdma.limits.pds = 2", [&] {
      rdma_event_channel* channel = rdma_create_event_channel();
      ibv_context* context = OpenDevice();
      StartTimer(timer.first, 1000, timer.second);
      Churn(context, Rounds(60, 200));
      const int free_fd = dup(STDIN_FILENO);
      close(free_fd);
      for (int round = 0; round < Rounds(30, 100); ++round) {
        ASSERT_EQ(rdma_destroy_id(CreateId(channel)), 0);
        ASSERT_EQ(open(kNode0, O_RDWR), free_fd);
        close(free_fd);
      }
      EXPECT_GT(ticks, 100);
      EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)) | ErrorOf(ibv_alloc_pd(context)), 0);
      EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)), ENOMEM);
    });
  }
}

// Each tick that is handled meanwhile would send the command back to the start.
TEST_P(Concurrency, ATimerCannotStarveACommandOfASlowBroker) {
  Confined("", [] {
    ibv_context* context = OpenDevice();
    const pid_t broker = OwnBroker();
    StopOwnBroker();
    kill(broker, SIGCONT);
    StartTimer(SA_RESTART, 20'000);
    for (const auto& command : std::to_array<std::function<int()>>(
             {[&] { return ErrorOf(ibv_alloc_pd(context)); },
              [] { return ErrorOf(open(kNode0, O_RDWR)); },
              [] { return ErrorOf(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)); }})) {
      kill(broker, SIGSTOP);
      if (fork() == 0) {
        sleep(1);
        _exit(kill(broker, SIGCONT));
      }
      ticks = 0;
      EXPECT_EQ(command(), 0);
      EXPECT_LT(ticks, 20) << "of 50";
    }
  });
}

TEST_P(Concurrency, ACallerThatWaitsForTheBrokerCanStillBeEnded) {
  Confined("", [] {
    const pid_t broker = OwnBroker();
    StopOwnBroker();
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
      const pid_t child = fork();
      if (child == 0) _exit(open(kNode0, O_RDWR));
      const std::string call = "/proc/" + std::to_string(child) + "/wchan";
      EXPECT_TRUE(Eventually([&] { return ReadFile(call).starts_with("seccomp"); }));
      kill(child, signal);
      int status = 0;
      EXPECT_TRUE(Eventually([&] { return waitpid(child, &status, WNOHANG) == child; }));
      EXPECT_EQ(status, signal);
    }
    kill(broker, SIGCONT);
  });
}

TEST_P(Concurrency, ARepeatedCallGetsTheFirstResultAndANewOneRuns) {
  Confined("", [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    const AllocPd pd;
    ASSERT_EQ(client.Sealed(fd, pd.ioctl), 0);
    const Destroy destroy(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, pd.response.pd_handle);
    EXPECT_EQ(client.InBroker(fd, destroy.ioctl), 0);
    --client.sequence;
    EXPECT_EQ(client.InBroker(fd, destroy.ioctl), 0);
    EXPECT_EQ(client.InBroker(fd, destroy.ioctl), -ENOENT);
  });
}

TEST_P(ConcurrencyRaces, ThreadsThatFirstUseAnInheritedChannelTogetherAreAllWoken) {
  NativeAndConfined("", [](bool /*confined*/) {
    for (int round = 0; round < Rounds(4, 10); ++round) {
      InChild([] {
        constexpr int kThreads = 4;
        rdma_event_channel* channel = rdma_create_event_channel();
        std::vector<rdma_cm_id*> ids;
        while (ids.size() < kThreads) ids.push_back(CreateId(channel));
        channel->fd = dup(channel->fd);
        std::latch all_ready(kThreads);
        std::vector<std::jthread> waiters;
        while (waiters.size() < kThreads) {
          waiters.emplace_back([&] {
            all_ready.arrive_and_wait();
            EXPECT_EQ(NextEvent(channel), RDMA_CM_EVENT_ADDR_RESOLVED);
          });
        }
        std::this_thread::sleep_for(100ms);
        for (rdma_cm_id* id : ids) {
          rdma_resolve_addr(id, nullptr, SocketAddress(kAddress0, 7004).get(), 5000);
        }
      });
    }
  });
}

TEST_P(Concurrency, WaitingForAnEventTakesSignalsAndCancellationAsItDoesNatively) {
  NativeAndConfined("", [](bool /*confined*/) {
    rdma_event_channel* channel = rdma_create_event_channel();
    rdma_cm_id* id = CreateId(channel);

    pthread_t waiter{};
    const auto wait = [](void* argument) -> void* {
      NextEvent(static_cast<rdma_event_channel*>(argument));
      return nullptr;
    };
    pthread_create(&waiter, nullptr, wait, channel);
    std::this_thread::sleep_for(100ms);
    pthread_cancel(waiter);
    void* result = nullptr;
    pthread_join(waiter, &result);
    EXPECT_EQ(result, PTHREAD_CANCELED);

    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    EXPECT_EQ(ErrorOf(NextEvent(channel)), EAGAIN);
    fcntl(channel->fd, F_SETFL, 0);

    StartTimer(0, 20'000);
    EXPECT_EQ(ErrorOf(NextEvent(channel)), EINTR);

    StartTimer(SA_RESTART, 20'000);
    const std::jthread later([id] {
      std::this_thread::sleep_for(200ms);
      rdma_resolve_addr(id, nullptr, SocketAddress(kAddress0, 7003).get(), 5000);
    });
    EXPECT_EQ(NextEvent(channel), RDMA_CM_EVENT_ADDR_RESOLVED);
  });
}

}  // namespace
}  // namespace rdmashim::test
