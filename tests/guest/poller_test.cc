// The broker's poller. tests/CMakeLists.txt gives these tests a guest of their own.
#include <sched.h>

#include <chrono>
#include <fstream>
#include <latch>
#include <thread>

#include "base/spin.h"
#include "control/launch.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "verbs/abi.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

RDMASHIM_ROOT_SUITE(Poller);

// Commands that run in the broker, and have an answer to check.
class Burst {
 public:
  void Step() {
    rights_ ^= IBV_ACCESS_REMOTE_READ;
    ibv_qp_attr state{};
    ibv_qp_init_attr made{};
    ASSERT_EQ(MoveToInit(qp_, rights_) | ibv_query_qp(qp_, &state, IBV_QP_ACCESS_FLAGS, &made), 0);
    ASSERT_EQ(state.qp_access_flags, rights_);
  }
  // Whether a run of them has hardly ever left this thread's core.
  bool IsPolled() {
    constexpr int kCommands = 20;
    const long sleeps = SleepsDuring([&] {
      for (int i = 0; i < kCommands; ++i) Step();
    });
    return sleeps < kCommands / 4;
  }
  // Returns at once if so, while the poller still polls. The broker lets a burst go if any task
  // happens to be runnable as it begins, and then starts no poller for a while.
  bool BecomesPolled(int bursts) {
    constexpr int kRunsInBurst = 10;
    for (; bursts > 0; --bursts, usleep(200'000)) {
      for (int run = 0; run < kRunsInBurst; ++run) {
        if (IsPolled()) return true;
      }
    }
    return false;
  }

  ibv_pd* const pd = ibv_alloc_pd(OpenDevice());
  ibv_cq* const cq = ibv_create_cq(pd->context, 1, nullptr, nullptr, 0);

 private:
  ibv_qp* const qp_ = CreateQp(pd, cq);
  unsigned rights_ = 0;
};

std::chrono::nanoseconds BrokersCpuTime() {
  clockid_t clock = 0;
  timespec used{};
  EXPECT_EQ(clock_getcpuclockid(OwnBroker(), &clock) | clock_gettime(clock, &used), 0);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

void KeepToFirstCore() {
  cpu_set_t first{};
  CPU_SET(0, &first);
  ASSERT_EQ(sched_setaffinity(0, sizeof first, &first), 0);
}

constexpr int kManyBursts = 100;
constexpr int kSomeBursts = 8;

TEST_P(Poller, APolledCommandIsJudgedAndTheBrokerThenSleeps) {
  const Outcome outcome = Confined("rdma.peers = '192.0.2.1'", [] {
    Burst burst;
    ibv_qp* qp = CreateQp(burst.pd, burst.cq);
    ASSERT_EQ(MoveToInit(qp), 0);
    ASSERT_TRUE(burst.BecomesPolled(kManyBursts));
    EXPECT_EQ(MoveToRtr(qp, 1, "192.0.2.9"), EACCES);
    ASSERT_TRUE(burst.BecomesPolled(kManyBursts));
    EXPECT_EQ(MoveToRtr(qp, qp->qp_num), 0);

    sleep(1);
    const std::chrono::nanoseconds before = BrokersCpuTime();
    sleep(1);
    EXPECT_EQ(BrokersCpuTime(), before);
  });
  EXPECT_THAT(outcome.err, HasSubstr("192.0.2.9"));
}

// The poller does not know who has posted a command, and must neither lend nor withhold a right.
TEST_P(Poller, ACommandThatDependsOnItsCallerTakesATrip) {
  Confined("", [] {
    Burst burst;
    ibv_qp* qp = CreateQp(burst.pd, burst.cq, IBV_QPT_UD);
    rdma_event_channel* channel = rdma_create_event_channel();
    const auto use_controlled_qkey = [&] {
      EXPECT_TRUE(burst.BecomesPolled(kManyBursts));
      ibv_qp_attr attr{};
      attr.qp_state = IBV_QPS_INIT;
      attr.port_num = 1;
      attr.qkey = verbs::kControlledQkey;
      return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    };
    EXPECT_EQ(use_controlled_qkey(), 0);
    ASSERT_TRUE(burst.BecomesPolled(kManyBursts));
    EXPECT_NE(CreateId(channel), nullptr);
    ASSERT_EQ(setuid(kNobody), 0);
    EXPECT_EQ(use_controlled_qkey(), EPERM);
  });
}

// One thread keeps the poller at work while another puts their process in the launch.
TEST_P(Poller, ItServesNoProcessThatHasEnteredANestedLaunch) {
  const std::string slurm = Built("standin_slurm") + " " + Built("spank_rdmashim.so");
  const HostChange job(slurm + " prolog --job=1", slurm + " epilog --job=1");
  const auto connect_after = [](const char* policy) {
    Burst burst;
    ibv_qp* qp = CreateQp(burst.pd, burst.cq);
    ASSERT_EQ(MoveToInit(qp), 0);
    std::latch is_polled(1);
    std::atomic<bool> has_entered = false;
    const std::jthread launcher([&] {
      is_polled.wait();
      UniqueFd view;
      Text error;
      EXPECT_TRUE(control::JoinSandbox(policy, control::Named::kAnew, view, error))
          << error.c_str();
      has_entered = true;
    });
    EXPECT_TRUE(burst.BecomesPolled(kManyBursts));
    is_polled.count_down();
    while (!has_entered) burst.Step();
    EXPECT_EQ(MoveToRtr(qp, qp->qp_num), policy == nullptr ? 0 : EACCES);
  };
  Inside({.argv = {"sh", "-c", "exec " + slurm + " step --job=1 \"exec $0 $1\""},
          .mode = Mode::kNative},
         [&] {
           const Scratch folder;
           const std::string policy = folder.Write("own.toml", "rdma.peers = '192.0.2.9'");
           InChild([&] { connect_after(nullptr); });
           for (int round = 0; round < 24; ++round) InChild([&] { connect_after(policy.c_str()); });
         });
}

// The rival waits behind the caller, so the poller has the other core to itself and could go on.
TEST_P(Poller, ItTakesNoCoreThatATaskWants) {
  Confined("", [] {
    Burst burst;
    KeepToFirstCore();
    ASSERT_TRUE(burst.BecomesPolled(kManyBursts));
    const std::jthread rival([](const std::stop_token& stop) {
      const sched_param none{};
      EXPECT_EQ(sched_setscheduler(0, SCHED_IDLE, &none), 0);
      while (!stop.stop_requested()) PauseSpinning();
    });
    usleep(100'000);
    EXPECT_FALSE(burst.BecomesPolled(kSomeBursts));
  });
}

TEST_P(Poller, ItSpendsNoneOfAQuota) {
  const HostChange cgroup("cd /sys/fs/cgroup; echo +cpu >cgroup.subtree_control; mkdir quota",
                          "until rmdir /sys/fs/cgroup/quota; do sleep 0.1; done");
  for (const std::string quota : {"max", "400000"}) {
    const auto enter = [&] {
      std::ofstream("/sys/fs/cgroup/quota/cpu.max") << quota;
      std::ofstream("/sys/fs/cgroup/quota/cgroup.procs") << 0;
    };
    const bool is_free = quota == "max";
    Inside({.before_exec = enter},
           [&] { EXPECT_EQ(Burst().BecomesPolled(is_free ? kManyBursts : kSomeBursts), is_free); });
  }
}

}  // namespace
}  // namespace rdmashim::test
