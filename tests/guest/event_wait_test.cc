// A thread that waits for an rdma_cm event, while others close and reuse its fd.
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

#include <atomic>
#include <climits>
#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/poll_now.h"
#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using namespace std::chrono_literals;

RDMASHIM_GUEST_SUITE(EventWait);

// A thread in one rdma_get_cm_event.
class Waiter {
 public:
  static constexpr int kWaiting = INT_MAX;

  // Returns once it sleeps there.
  explicit Waiter(int fd) : channel_{fd} {
    pthread_create(&thread_, nullptr, Wait, this);
    EXPECT_TRUE(Eventually([&] { return IsAsleep(); }));
    // The broker takes calls in order, and is then given time to serve that one.
    rdma_destroy_event_channel(rdma_create_event_channel());
    std::this_thread::sleep_for(50ms);
  }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    pthread_cancel(thread_);
    pthread_join(thread_, nullptr);
  }

  // The event's type, minus an errno, or kWaiting.
  [[nodiscard]] int result() const { return result_; }

  [[nodiscard]] bool Gets(int expected) const {
    return Eventually([&] { return result_ != kWaiting; }) && result_ == expected;
  }

  // In the kernel's wait, or in the broker's.
  [[nodiscard]] bool IsAsleep() const {
    const std::string task = "/proc/self/task/" + std::to_string(id_);
    const std::string call = ReadFile(task + "/syscall");
    const std::string selector =
        absl::StrFormat(" %#x ", protocol::Selector{.op = protocol::Op::kAwaitEvent}.Pack());
    return ReadFile(task + "/wchan").starts_with("ucma_get_event") ||
           absl::StrContains(call, selector);
  }

  void Signal(int flags) const {
    struct sigaction action {};
    action.sa_handler = [](int /*signal*/) {};
    action.sa_flags = flags;
    sigaction(SIGUSR1, &action, nullptr);
    pthread_kill(thread_, SIGUSR1);
  }

  // From now on it runs only when the core has nothing else to do.
  void Lag() const {
    const sched_param none{};
    EXPECT_EQ(pthread_setschedparam(thread_, SCHED_IDLE, &none), 0);
  }

 private:
  static void* Wait(void* argument) {
    auto& self = *static_cast<Waiter*>(argument);
    self.id_ = gettid();
    const int event = NextEvent(&self.channel_);
    self.result_ = event < 0 ? -errno : event;
    while (true) pause();  // its exit would let the broker forget its wait
  }

  rdma_event_channel channel_;
  pthread_t thread_{};
  std::atomic<pid_t> id_ = 0;
  std::atomic<int> result_ = kWaiting;
};

void CauseEvent(rdma_cm_id* id) {
  EXPECT_EQ(rdma_resolve_addr(id, nullptr, SocketAddress(kAddress0, 7004).get(), 5000), 0);
}

// The shim then passes the file again. Nothing would ever answer the wait.
TEST_P(EventWait, AWaitOnAChannelThatTheBrokerLacksIsAnsweredAtOnce) {
  Confined("", [] {
    RawClient client;
    const int fd = client.Open("/dev/infiniband/rdma_cm");
    ASSERT_EQ(client.Call(protocol::Op::kClose, fd), 0);
    EXPECT_EQ(client.Call(protocol::Op::kAwaitEvent, fd), -protocol::kUnknownFile);
  });
}

TEST_P(EventWait, ItGetsItsEventWhateverBecomesOfItsFd) {
  NativeAndConfined("", [](bool /*confined*/) {
    for (const auto& lose : std::to_array<void (*)(int)>(
             {[](int fd) { close(fd); }, [](int fd) { dup2(STDIN_FILENO, fd); },
              [](int fd) { syscall(SYS_close, fd); },
              [](int fd) { syscall(SYS_dup3, STDIN_FILENO, fd, 0); }})) {
      rdma_event_channel* channel = rdma_create_event_channel();
      rdma_cm_id* id = CreateId(channel);
      const int fd = dup(channel->fd);
      const Waiter waiter(fd);
      lose(fd);
      CauseEvent(id);
      EXPECT_TRUE(waiter.Gets(RDMA_CM_EVENT_ADDR_RESOLVED)) << waiter.result();
    }
  });
}

TEST_P(EventWait, ItTakesNoEventOfTheChannelThatHasItsNumberNow) {
  NativeAndConfined("", [](bool /*confined*/) {
    rdma_event_channel* first = rdma_create_event_channel();
    rdma_cm_id* id = CreateId(first);
    const int fd = dup(first->fd);
    const Waiter waiter(fd);
    syscall(SYS_close, fd);

    rdma_event_channel* second = rdma_create_event_channel();
    ASSERT_EQ(second->fd, fd);
    rdma_cm_id* other = CreateId(second);
    CauseEvent(other);
    std::this_thread::sleep_for(200ms);
    ASSERT_EQ(waiter.result(), Waiter::kWaiting);
    CauseEvent(id);
    EXPECT_TRUE(waiter.Gets(RDMA_CM_EVENT_ADDR_RESOLVED)) << waiter.result();
    EXPECT_EQ(NextEvent(second), RDMA_CM_EVENT_ADDR_RESOLVED);
  });
}

// This is how rping ends: the event that woke the thread goes with its id, and then the channel.
TEST_P(EventWait, ItSleepsOnIfItsEventAndItsChannelGoBeforeItRuns) {
  NativeAndConfined("", [](bool /*confined*/) {
    for (int round = 0; round < Rounds(10, 30); ++round) {
      rdma_event_channel* channel = rdma_create_event_channel();
      rdma_cm_id* id = CreateId(channel);
      const Waiter waiter(channel->fd);
      waiter.Lag();
      CauseEvent(id);
      // A sleep would give the waiter the core.
      const auto deadline = std::chrono::steady_clock::now() + 100ms;
      while (PollNow(channel->fd, POLLIN) == 0 && std::chrono::steady_clock::now() < deadline) {
      }
      ASSERT_EQ(rdma_destroy_id(id), 0);
      rdma_destroy_event_channel(channel);
      EXPECT_TRUE(
          Eventually([&] { return waiter.result() != Waiter::kWaiting || waiter.IsAsleep(); }));
      // It may have been first. librdmacm makes the event an error if the id then goes at once.
      ASSERT_THAT(waiter.result(), testing::AnyOf(Waiter::kWaiting, RDMA_CM_EVENT_ADDR_RESOLVED,
                                                  RDMA_CM_EVENT_ADDR_ERROR));
      if (waiter.result() != Waiter::kWaiting) continue;
      EXPECT_TRUE(Eventually([&] {
        waiter.Signal(SA_RESTART);  // one that comes between two waits does nothing
        return waiter.result() != Waiter::kWaiting;
      }));
      ASSERT_EQ(waiter.result(), -EBADF);
    }
  });
}

TEST_P(EventWait, AClosedChannelKeepsItsPortOnlyWhileAThreadWaits) {
  NativeAndConfined("", [](bool /*confined*/) {
    SocketAddress address(kAddress0, FreshPort());
    rdma_event_channel* other = rdma_create_event_channel();
    rdma_event_channel* channel = rdma_create_event_channel();
    rdma_cm_id* listener = CreateId(channel);
    ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
    {
      const Waiter waiter(channel->fd);
      close(channel->fd);
      EXPECT_EQ(ErrorOf(rdma_bind_addr(CreateId(other), address.get())), EADDRINUSE);
    }
    EXPECT_EQ(ErrorOf(rdma_bind_addr(CreateId(other), address.get())), 0);
  });
}

TEST_P(EventWait, AClosedChannelsPeerIsToldOnceASignalHasEndedTheWait) {
  NativeAndConfined("", [](bool /*confined*/) {
    for (const auto& [flags, error] : {std::pair(0, EINTR), {SA_RESTART, EBADF}}) {
      const CmPair pair({kAddress0, FreshPort()});
      const Waiter waiter(pair.client->channel->fd);
      close(pair.client->channel->fd);
      EXPECT_EQ(PollNow(pair.server->channel->fd, POLLIN), 0);
      waiter.Signal(flags);
      EXPECT_TRUE(waiter.Gets(-error)) << waiter.result();
      ASSERT_TRUE(Eventually([&] { return PollNow(pair.server->channel->fd, POLLIN) != 0; }));
      EXPECT_EQ(NextEvent(pair.server->channel), RDMA_CM_EVENT_DISCONNECTED);
    }
  });
}

TEST_P(EventWait, AClosedChannelTurnsRequestsAwayOnceItsWaiterHasGone) {
  NativeAndConfined("", [](bool /*confined*/) {
    SocketAddress address(kAddress0, FreshPort());
    rdma_event_channel* other = rdma_create_event_channel();
    rdma_event_channel* channel = rdma_create_event_channel();
    rdma_cm_id* listener = CreateId(channel);
    ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
    {
      const Waiter waiter(channel->fd);
      close(channel->fd);
    }
    ASSERT_EQ(Connect(CreateId(other), address), 0);
    EXPECT_EQ(NextEvent(other), RDMA_CM_EVENT_REJECTED);
  });
}

TEST_P(EventWait, AClosedChannelCountsAsOpenWhileAThreadWaits) {
  Confined("", [] {
    const int awaited = open(kCmNode, O_RDWR);
    {
      const Waiter waiter(awaited);
      close(awaited);
      int opened = 0;
      while (opened < 1100 && open(kCmNode, O_RDWR) >= 0) ++opened;
      EXPECT_EQ(opened, 1023);
    }
    EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), 0);
  });
}

}  // namespace
}  // namespace rdmashim::test
