// Things that die, go away or misbehave.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <linux/netlink.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <set>
#include <span>
#include <thread>

#include "base/files.h"
#include "base/unique_fd.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

using testing::ElementsAre;
using testing::HasSubstr;

RDMASHIM_ROOT_SUITE(Faults);
RDMASHIM_ROOT_SUITE(FaultRaces);
RDMASHIM_ROOT_SUITE(GpuFaults);

// Under emulation. On hardware a caller learns within microseconds.
constexpr auto kBound = 10s;

size_t FdsOf(pid_t process) {
  return ListFolder("/proc/" + std::to_string(process) + "/fd").size();
}
bool NoRegionIsLeft() { return Shell("rdma resource show mr").empty(); }

// One of each kind of command. Returns 0, or the first errno.
int RegisterOnce(ibv_pd* pd, std::atomic<int>& rounds) {
  static std::array<char, 8192> buffer;
  // The policy forbids this one, and no fault may let it through.
  if (ibv_reg_mr(pd, buffer.data(), buffer.size(),
                 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE) != nullptr) {
    _exit(99);
  }
  ibv_mr* mr = ibv_reg_mr(pd, buffer.data(), buffer.size(), 0);
  if (mr == nullptr) return errno;
  ++rounds;
  return ibv_dereg_mr(mr);
}

constexpr const char* kPolicy = "rdma = {remote_access = 'read', limits.mrs = 2}";

// In full, a thousand faults: 450 stops and 100 kills of the broker, and 450 kills of the program.
TEST_P(FaultRaces, KillingOrStoppingAtRandomPointsHarmsNothingElse) {
  const Launch quiet = {.policy = kPolicy,
                        .env = {"RDMASHIM_LOG=error", "RDMASHIM_EARLY_CHECK=0"},
                        .timeout = LongestTimeout()};
  Inside(quiet, [] {
    std::minstd_rand random(1);
    const pid_t broker = OwnBroker();
    std::atomic<int>& rounds = SharedCounter();
    const auto goes_on = [&] {
      const int before = rounds;
      const auto deadline = steady_clock::now() + kBound;
      while (rounds < before + 2 && steady_clock::now() < deadline) usleep(500);
      return rounds >= before + 2;
    };
    DeviceNames();
    for (int i = 0; i < Rounds(30, 450); ++i) {
      const pid_t worker = fork();
      if (worker == 0) {
        for (ibv_pd* pd = ibv_alloc_pd(OpenDevice()); RegisterOnce(pd, rounds) == 0;) {
        }
        _exit(1);
      }
      ASSERT_TRUE(goes_on()) << "after a kill";
      usleep(random() % 3000);
      kill(broker, SIGSTOP);
      ASSERT_TRUE(goes_on()) << "after a stop";
      usleep(random() % 3000);
      kill(worker, SIGKILL);
      int status = 0;
      waitpid(worker, &status, 0);
      ASSERT_EQ(status, SIGKILL);
    }
    EXPECT_TRUE(Eventually([] { return OwnStatus()["limits"]["mrs"]["used"] == 0; }));
    EXPECT_TRUE(Eventually(NoRegionIsLeft));
  });

  for (int i = 0; i < Rounds(5, 100); ++i) {
    const Outcome outcome = Inside(quiet, [i] {
      ibv_pd* pd = ibv_alloc_pd(OpenDevice());
      const pid_t broker = OwnBroker();
      steady_clock::time_point killed;
      std::thread killer([&] {
        usleep(5000 + i * 997 % 5000);
        killed = steady_clock::now();
        kill(broker, SIGKILL);
      });
      std::atomic<int> rounds;
      int error = 0;
      while ((error = RegisterOnce(pd, rounds)) == 0) {
      }
      killer.join();
      EXPECT_EQ(error, EIO);
      EXPECT_LT(steady_clock::now() - killed, kBound);
      EXPECT_EQ(RegisterOnce(pd, rounds), EIO);
    });
    if (IsOuter()) {
      EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("the broker has died")));
    }
  }
  EXPECT_TRUE(Eventually(NoRegionIsLeft));
}

TEST_P(GpuFaults, TrafficOnMappedQueuesOutlivesTheBroker) {
  const StandIns hardware;
  Confined("", [] {
    StandInLink link;
    std::array<char, 8> target{};
    const ibv_mr* mr = ibv_reg_mr(link.pd, target.data(), target.size(), kReadWrite);
    const GpuClient gpu;
    kill(OwnBroker(), SIGKILL);
    EXPECT_TRUE(Eventually([&] { return ibv_alloc_pd(link.context) == nullptr; }));
    link.host[0] = 'x';
    EXPECT_EQ(link.Transfer(IBV_WR_RDMA_WRITE, mr, reinterpret_cast<uintptr_t>(target.data()), 1),
              IBV_WC_SUCCESS);
    EXPECT_EQ(target[0], 'x');
    Export request = gpu.Request(1, 4096);
    EXPECT_EQ(ErrorOf(ioctl(gpu.gpu, request.request(), request.words.data())), EIO);
  });
}

constexpr const char* kAddress2 = "203.0.113.1";

// What a program with traffic under way sees, step by step, as the host changes under it. It says
// in $STEPS when it is ready for each change.
void WatchTheHostChange() {
  Loopback link(false, false, "rxe2", kAddress2);
  fcntl(link.context->async_fd, F_SETFL, O_NONBLOCK);
  std::cout << link.RoundTrip("begun") << "\n";
  const std::string steps = getenv("STEPS") + std::string("/");
  // rxe sends no event when it is removed.
  for (const auto& [name, awaited] :
       std::to_array<std::pair<const char*, std::set<int>>>({{"address", {IBV_EVENT_GID_CHANGE}},
                                                             {"down", {IBV_EVENT_PORT_ERR}},
                                                             {"removed", {}}})) {
    const std::string step = name;
    std::ofstream(steps + step).flush();
    ASSERT_TRUE(Eventually([&] { return Exists(steps + step + "-done"); }));
    std::set<int> events;
    ASSERT_TRUE(Eventually([&, &awaited = awaited] {
      for (ibv_async_event event{}; ibv_get_async_event(link.context, &event) == 0;
           ibv_ack_async_event(&event)) {
        events.insert(event.event_type);
      }
      return std::ranges::includes(events, awaited);
    })) << step;
    // Later changes may bring more of these, at no set time.
    if (step != "address") events.erase(IBV_EVENT_GID_CHANGE);
    ibv_port_attr port{};
    std::cout << step << ": events " << testing::PrintToString(events) << ", port "
              << ibv_query_port(link.context, 1, &port) << " " << port.state << ", pd "
              << ErrorOf(ibv_alloc_pd(link.context));
    // rxe unmaps nothing, so the post gets as far as its doorbell.
    link.PostSend(step);
    usleep(200'000);  // nothing shows when the kernel has dealt with the first
    std::cout << ", post " << link.PostSend(step) << "\n";
  }
  std::cout << "destroyed " << ibv_destroy_qp(link.sender) << " closed "
            << ibv_close_device(link.context) << "\n";
}

TEST_P(Faults, ADeviceThatChangesAndGoesLooksAsItDoesNatively) {
  std::map<Mode, std::string> seen;
  for (const Mode mode : {Mode::kNative, Mode::kPreload}) {
    const Scratch steps;
    const HostChange device(
        "ip link add rd2 type dummy; ip address add 203.0.113.1/24 dev rd2; ip link set rd2 up; "
        "rdma link add rxe2 type rxe netdev rd2",
        "ip link del rd2");
    std::jthread host;
    if (IsOuter()) {
      host = std::jthread([&] {
        for (const auto& [step, change] : std::to_array<std::pair<std::string, std::string>>(
                 {{"address", "ip address add 203.0.113.9/24 dev rd2"},
                  {"down", "ip link set rd2 down"},
                  {"removed",
                   "(rdma link del rxe2 &) >/dev/null 2>&1; while [ -e /dev/infiniband/uverbs2 ]; "
                   "do sleep 0.05; done"}})) {
          const std::string ready = steps.path() + "/" + step;
          ASSERT_TRUE(Eventually([&] { return Exists(ready); }));
          Shell(change + "; touch " + ready + "-done");
        }
      });
    }
    seen[mode] = Inside({.mode = mode, .env = {"STEPS=" + steps.path()}}, WatchTheHostChange).out;
    if (!IsOuter()) continue;
    host.join();
    EXPECT_TRUE(Eventually([] { return access("/sys/class/infiniband/rxe2", F_OK) != 0; }));
  }
  EXPECT_THAT(seen[Mode::kNative],
              HasSubstr("down: events { " + std::to_string(IBV_EVENT_PORT_ERR)));
  EXPECT_EQ(seen[Mode::kPreload], seen[Mode::kNative]);
}

TEST_P(FaultRaces, AProcessThatFloodsAndScribblesHarmsOnlyItself) {
  Inside({.policy = "", .env = {"RDMASHIM_LOG=error"}}, [] {
    const pid_t flooder = fork();
    if (flooder == 0) {
      RawClient client;
      client.MapSlot(0);
      const int fd = client.OpenContext(kNode0);
      std::thread([&] {
        std::minstd_rand random(2);
        for (auto* bytes = reinterpret_cast<volatile uint8_t*>(client.mailbox);;) {
          bytes[random() % (offsetof(protocol::Mailbox, slots) + 1200)] = random();
          reinterpret_cast<volatile uint8_t*>(client.tail())[random() % 4096] = random();
        }
      }).detach();
      for (unsigned i = 0;; ++i) {
        const auto op =
            static_cast<protocol::Op>(static_cast<unsigned>(protocol::Op::kOpenNode) + i % 11);
        const long result = op == protocol::Op::kClose ? 0 : client.Call(op, fd, i);
        if (op == protocol::Op::kOpenFdSocket) close(static_cast<int>(result));
      }
    }
    for (int i = 0; i < 5; ++i) EXPECT_EQ(Loopback().RoundTrip("calm"), "calm");
    EXPECT_EQ(waitpid(flooder, nullptr, WNOHANG), 0);
    kill(flooder, SIGKILL);
  });
}

TEST_P(Faults, AProcessHasAtMostSoManyNodesOpen) {
  const Outcome outcome = NativeAndConfined("", [](bool confined) {
    int opened = 0;
    while (opened < 1100 && open(kCmNode, O_RDWR) >= 0) ++opened;
    EXPECT_EQ(opened, confined ? 1024 : 1100);
    InChild([] { EXPECT_EQ(Loopback().RoundTrip("fine"), "fine"); });
  });
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("may have 1024 RDMA nodes open")));
}

void LimitFds() {
  const rlimit files = {200, 200};
  setrlimit(RLIMIT_NOFILE, &files);
}

// Returns a process that has opened nodes until the broker had no fd left for it.
pid_t StartHoarder() {
  std::array<int, 2> full{};
  EXPECT_EQ(pipe(full.data()), 0);
  const pid_t hoarder = fork();
  if (hoarder == 0) {
    while (open(kCmNode, O_RDWR) >= 0) {
    }
    const int error = errno;
    _exit(write(full[1], &error, sizeof error) < 0 ? 1 : pause());
  }
  close(full[1]);
  int error = 0;
  EXPECT_EQ(read(full[0], &error, sizeof error), sizeof error);
  EXPECT_EQ(error, ENFILE);
  close(full[0]);
  return hoarder;
}

TEST_P(Faults, AProcessThatHoardsFdsLeavesTheOthersWorking) {
  const Outcome outcome = Inside({.policy = "", .before_exec = LimitFds}, [] {
    Loopback link;
    const pid_t hoarder = StartHoarder();
    EXPECT_EQ(ErrorOf(ibv_alloc_pd(link.context)), 0);
    EXPECT_EQ(link.RoundTrip("fine"), "fine");
    InChild([] { EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), ENOMEM); });
    kill(hoarder, SIGKILL);
    ASSERT_EQ(waitpid(hoarder, nullptr, 0), hoarder);
    EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), 0);
  });
  EXPECT_THAT(outcome.Messages(),
              testing::AllOf(testing::SizeIs(2), testing::Each(HasSubstr("ulimit -Hn"))));
}

// On one core, an idled thread runs only when no other can, so the next command gets there first.
void UseOneCore() {
  cpu_set_t first{};
  CPU_SET(0, &first);
  sched_setaffinity(0, sizeof first, &first);
}

int Idle(pid_t thread) {
  const sched_param none{};
  return ErrorOf(sched_setscheduler(thread, SCHED_IDLE, &none));
}

// Its first thread is the one that learns of a death.
void IdleTheBroker() { ASSERT_EQ(Idle(OwnBroker()), 0); }

void KillAndAwait(pid_t process) {
  const UniqueFd death(syscall(SYS_pidfd_open, process, 0));
  pollfd dead = {death.get(), POLLIN, 0};
  kill(process, SIGKILL);
  ASSERT_EQ(poll(&dead, 1, -1), 1);
}

TEST_P(Faults, TheFdsOfADeadProcessAreFreeAtOnce) {
  const auto prepare = [] {
    LimitFds();
    UseOneCore();
  };
  Inside({.policy = "", .env = {"RDMASHIM_LOG=error"}, .before_exec = prepare}, [] {
    IdleTheBroker();
    const auto open_after = [](pid_t hoarder) {
      KillAndAwait(hoarder);
      const UniqueFd node(open(kCmNode, O_RDWR));
      EXPECT_EQ(ErrorOf(node.get()), 0);
    };
    ASSERT_EQ(close(open(kCmNode, O_RDWR)), 0);
    for (int i = 0; i < 3; ++i) {
      open_after(StartHoarder());
      const pid_t hoarder = StartHoarder();
      SCOPED_TRACE("in a process that has no session yet");
      InChild([&] { open_after(hoarder); });
    }
  });
}

TEST_P(Faults, ThePortOfADeadProcessIsFreeAtOnce) {
  const auto restart_servers = [](bool confined) {
    if (confined) IdleTheBroker();
    rdma_event_channel* channel = rdma_create_event_channel();
    for (uint16_t port = 7100; port < 7120; ++port) {
      // Ids that allow reuse can all bind, and conflict when one listens.
      int reuse = port % 2;
      SCOPED_TRACE(reuse != 0 ? "listen" : "bind");
      const auto bind = [&](rdma_cm_id* id) {
        rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &reuse, sizeof reuse);
        return ErrorOf(rdma_bind_addr(id, SocketAddress(kAddress0, port).get()));
      };
      const pid_t server = fork();
      if (server == 0) _exit(bind(CreateId(rdma_create_event_channel())) != 0 ? 1 : raise(SIGSTOP));
      waitpid(server, nullptr, WUNTRACED);
      rdma_cm_id* successor = CreateId(channel);
      if (reuse != 0) {
        ASSERT_EQ(bind(successor), 0);
      }
      const auto take_port = [&] {
        return reuse != 0 ? ErrorOf(rdma_listen(successor, 1)) : bind(successor);
      };
      EXPECT_EQ(take_port(), EADDRINUSE);
      KillAndAwait(server);
      EXPECT_EQ(take_port(), 0);
      rdma_destroy_id(successor);
    }
  };
  NativeAndConfined("", restart_servers, {.before_exec = UseOneCore});
}

TEST_P(Faults, TheRoomOfAClosedNetlinkSocketIsFreeAtOnce) {
  Inside({.policy = "", .before_exec = UseOneCore}, [] {
    const std::string tasks = "/proc/" + std::to_string(OwnBroker()) + "/task";
    const std::vector<std::string> older = ListFolder(tasks);
    const auto open_link = [] { return UniqueFd(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)); };
    std::vector<UniqueFd> links;
    while (links.emplace_back(open_link())) {
    }
    ASSERT_EQ(errno, ENOBUFS);
    // A socket's own thread is the one that learns of its close.
    for (const std::string& thread : ListFolder(tasks)) {
      if (std::ranges::count(older, thread) == 0) Idle(std::stoi(thread));
    }
    for (UniqueFd& link : std::span(links).first(20)) {
      link = {};
      link = open_link();
      EXPECT_EQ(ErrorOf(link.get()), 0);
    }
    EXPECT_FALSE(open_link());
  });
}

// The broker opens a new file in / for the program, and a lease holds each such open up. They are
// opens for writing: one for reading wakes at every tick, and 512 of those swamp an emulated CPU.
TEST_P(Faults, WithEveryThreadStuckACommandIsRefusedQuickly) {
  const HostChange lease("sysctl -q fs.lease-break-time=600",
                         "sysctl -q fs.lease-break-time=45; rm -f /leased");
  const Outcome outcome = Confined("", [] {
    ibv_context* context = OpenDevice();
    const pid_t broker = OwnBroker();
    std::ignore = signal(SIGIO, SIG_IGN);
    const int leased = open("/leased", O_RDWR | O_CREAT, 0600);
    ASSERT_EQ(fcntl(leased, F_SETLEASE, F_WRLCK), 0);
    std::atomic<int> opened = 0;
    std::vector<std::jthread> threads;
    while (threads.size() < 512) {
      threads.emplace_back([&] { opened += close(open("/leased", O_WRONLY)) == 0 ? 1 : 0; });
    }
    // Each has one more, with its caller's rights.
    EXPECT_TRUE(Eventually([&] { return StatusField("Threads", std::to_string(broker)) > 1026; }));

    EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)), ENOMEM);
    const auto refused = steady_clock::now();
    for (int i = 0; i < 5; ++i) EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)), ENOMEM);
    EXPECT_LT(steady_clock::now() - refused, 2s);
    EXPECT_LT(StatusField("Threads", std::to_string(broker)), 1032);

    fcntl(leased, F_SETLEASE, F_UNLCK);
    threads.clear();
    EXPECT_EQ(opened, 512);
    EXPECT_EQ(Loopback().RoundTrip("well again"), "well again");
  });
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("512 commands are stuck")));
}

TEST_P(Faults, ASoakLeavesTheBrokerAsItWasAndThenIdle) {
  Inside({.policy = "rdma.limits.pds = 9", .timeout = LongestTimeout()}, [] {
    const pid_t broker = OwnBroker();
    const std::string name = std::to_string(broker);
    ibv_context* context = OpenDevice();
    const auto run = [&](int commands) {
      for (int i = 0; i < commands / 2; ++i) ASSERT_EQ(ibv_dealloc_pd(ibv_alloc_pd(context)), 0);
      sleep(1);
    };
    run(Rounds(500, 2000));
    const long memory = StatusField("RssAnon", name);
    const size_t fds = FdsOf(broker);
    const char* scale = getenv("RDMASHIM_TEST_SCALE");
    run(Rounds(4000, 20'000) * (scale == nullptr ? 1 : std::stoi(scale)));
    EXPECT_LE(StatusField("RssAnon", name), memory + 256) << "KiB";
    EXPECT_EQ(FdsOf(broker), fds);
    EXPECT_LT(StatusField("VmRSS", name), 8192);
    const long wakeups = BrokerWakeUps();
    sleep(2);
    EXPECT_EQ(BrokerWakeUps(), wakeups);
  });
}

}  // namespace
}  // namespace rdmashim::test
