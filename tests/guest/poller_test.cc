// The broker's poller, on the guest that has two cores.
#include <sched.h>

#include <fstream>
#include <thread>

#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "verbs/abi.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

RDMASHIM_ROOT_SUITE(PollerRaces);

// Commands that run in the broker, and have an answer to check.
class Burst {
 public:
  // Whether a run of them has hardly ever left this thread's core.
  bool IsPolled() {
    constexpr int kCommands = 20;
    const long sleeps = SleepsDuring([&] {
      for (int i = 0; i < kCommands; ++i) Step();
    });
    return sleeps < kCommands / 4;
  }
  // Returns at once if so, while the poller still polls.
  bool BecomesPolled(int runs) {
    while (runs-- > 0) {
      if (IsPolled()) return true;
    }
    return false;
  }

  ibv_pd* const pd = ibv_alloc_pd(OpenDevice());
  ibv_cq* const cq = ibv_create_cq(pd->context, 1, nullptr, nullptr, 0);

 private:
  void Step() {
    rights_ ^= IBV_ACCESS_REMOTE_READ;
    ibv_qp_attr state{};
    ibv_qp_init_attr made{};
    ASSERT_EQ(MoveToInit(qp_, rights_) | ibv_query_qp(qp_, &state, IBV_QP_ACCESS_FLAGS, &made), 0);
    ASSERT_EQ(state.qp_access_flags, rights_);
  }

  ibv_qp* const qp_ = CreateQp(pd, cq);
  unsigned rights_ = 0;
};

constexpr int kManyRuns = 1000;
constexpr int kSomeRuns = 40;

TEST_P(PollerRaces, APolledCommandIsJudgedAndTheBrokerThenSleeps) {
  const Outcome outcome = Confined("rdma.peers = '192.0.2.1'", [] {
    Burst burst;
    ibv_qp* qp = CreateQp(burst.pd, burst.cq);
    ASSERT_EQ(MoveToInit(qp), 0);
    ASSERT_TRUE(burst.BecomesPolled(kManyRuns));
    EXPECT_EQ(MoveToRtr(qp, 1, "192.0.2.9"), EACCES);
    ASSERT_TRUE(burst.BecomesPolled(kManyRuns));
    EXPECT_EQ(MoveToRtr(qp, qp->qp_num), 0);

    sleep(1);
    const std::string broker = "/proc/" + std::to_string(OwnBroker()) + "/stat";
    const auto ticks = [&] { return Shell("cut -d' ' -f14,15 " + broker); };
    const std::string before = ticks();
    sleep(1);
    EXPECT_EQ(ticks(), before);
  });
  EXPECT_THAT(outcome.err, HasSubstr("192.0.2.9"));
}

// The poller does not know who has posted a command, and must neither lend nor withhold a right.
TEST_P(PollerRaces, ACommandThatDependsOnItsCallerTakesATrip) {
  Confined("", [] {
    Burst burst;
    ibv_qp* qp = CreateQp(burst.pd, burst.cq, IBV_QPT_UD);
    rdma_event_channel* channel = rdma_create_event_channel();
    const auto use_controlled_qkey = [&] {
      EXPECT_TRUE(burst.BecomesPolled(kManyRuns));
      ibv_qp_attr attr{};
      attr.qp_state = IBV_QPS_INIT;
      attr.port_num = 1;
      attr.qkey = verbs::kControlledQkey;
      return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    };
    EXPECT_EQ(use_controlled_qkey(), 0);
    ASSERT_TRUE(burst.BecomesPolled(kManyRuns));
    EXPECT_NE(CreateId(channel), nullptr);
    ASSERT_EQ(setuid(kNobody), 0);
    EXPECT_EQ(use_controlled_qkey(), EPERM);
  });
}

TEST_P(PollerRaces, ItTakesNoCoreThatATaskWants) {
  Confined("", [] {
    Burst burst;
    ASSERT_TRUE(burst.BecomesPolled(kManyRuns));
    const std::jthread rank([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
    usleep(100'000);
    EXPECT_FALSE(burst.BecomesPolled(kSomeRuns));
  });
}

TEST_P(PollerRaces, ItSpendsNoneOfAQuota) {
  const HostChange cgroup("cd /sys/fs/cgroup; echo +cpu >cgroup.subtree_control; mkdir quota",
                          "until rmdir /sys/fs/cgroup/quota; do sleep 0.1; done");
  for (const std::string quota : {"max", "400000"}) {
    const auto enter = [&] {
      std::ofstream("/sys/fs/cgroup/quota/cpu.max") << quota;
      std::ofstream("/sys/fs/cgroup/quota/cgroup.procs") << 0;
    };
    const bool is_free = quota == "max";
    Inside({.before_exec = enter},
           [&] { EXPECT_EQ(Burst().BecomesPolled(is_free ? kManyRuns : kSomeRuns), is_free); });
  }
}

}  // namespace
}  // namespace rdmashim::test
