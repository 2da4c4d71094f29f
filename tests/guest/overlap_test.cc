// Commands that sleep in the stand-in NIC's firmware, and what goes on meanwhile.
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <atomic>
#include <fstream>
#include <future>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "tests/guest/devx.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using namespace std::chrono_literals;

RDMASHIM_ROOT_SUITE(Overlap);
RDMASHIM_ROOT_SUITE(OverlapRaces);

constexpr size_t kPageBytes = 4096;
constexpr const char* kSixteenPages = "rdma.limits.pinned_memory = '64KiB'";

// For the commands that begin from now on.
void SetFirmwareDelay(std::chrono::microseconds delay) {
  std::ofstream parameter("/sys/module/standin_nic/parameters/command_delay_us");
  EXPECT_TRUE(parameter << delay.count() << std::flush);
}

ibv_pd* NewStandInPd() { return ibv_alloc_pd(OpenDevice(kStandInNic)); }

ibv_mr* RegisterPages(ibv_pd* pd, size_t pages, int protection = PROT_READ | PROT_WRITE) {
  void* start = mmap(nullptr, pages * kPageBytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return ibv_reg_mr(pd, start, pages * kPageBytes, IBV_ACCESS_LOCAL_WRITE);
}

// Leaves the ledger's bound too high.
void FailToRegister(ibv_pd* pd, size_t pages) {
  EXPECT_EQ(ErrorOf(RegisterPages(pd, pages, PROT_NONE)), EFAULT);
}

void ExpectRoomForExactly(ibv_pd* pd, size_t pages) {
  EXPECT_EQ(ErrorOf(RegisterPages(pd, pages + 1)), ENOMEM);
  EXPECT_EQ(ErrorOf(RegisterPages(pd, pages)), 0);
}

// Each command returns an errno, and has a thread of its own.
void ExpectAllSleepAtOnce(const std::vector<std::function<int()>>& commands) {
  SetFirmwareDelay(2s);
  std::vector<std::future<int>> results;
  results.reserve(commands.size());
  for (const auto& command : commands) results.push_back(std::async(std::launch::async, command));
  EXPECT_TRUE(Eventually([&] { return NicParameter("sleepers") == std::ssize(commands); }));
  SetFirmwareDelay(0s);
  for (std::future<int>& result : results) EXPECT_EQ(result.get(), 0);
}

// In each context the objects have the same handles.
TEST_P(Overlap, CommandsOnDifferentObjectsSleepTogether) {
  const StandIns stand_ins;
  Confined("rdma = {devx = 'vetted', peers = 'lid:7', limits = {qps = 99, pinned_memory = '1GiB'}}",
           [] {
             std::vector<std::function<int()>> commands;
             for (int i = 0; i < 2; ++i) {
               ibv_context* context = OpenDevx();
               ibv_pd* pd = ibv_alloc_pd(context);
               ibv_cq* cq = ibv_create_cq(context, 4, nullptr, nullptr, 0);
               commands.emplace_back([mr = RegisterPages(pd, 1)] { return ibv_dereg_mr(mr); });
               commands.emplace_back([qp = CreateQp(pd, cq)] { return MoveToInit(qp); });
               commands.emplace_back([qp = CreateQp(pd, cq)] { return ibv_destroy_qp(qp); });
               commands.emplace_back([=] { return ErrorOf(ibv_alloc_pd(context)); });
               commands.emplace_back([=] { return DevxQp(context).error; });
               commands.insert(commands.end(), 2, nullptr);
               for (auto& command : std::span(commands).last(2))
                 command = [qp = DevxQp(context)] { return mlx5dv_devx_obj_destroy(qp.object); };
             }
             commands.emplace_back([other = OpenDevx()] { return ibv_close_device(other); });
             ExpectAllSleepAtOnce(commands);
           });
}

// The broker leaves calls to the threads that are about to wake, and then none does.
TEST_P(Overlap, NoRankWaitsForAnotherOnceTheFirmwareHasSlowedDown) {
  const StandIns stand_ins;
  Confined("", [] {
    constexpr int kRanks = 32;
    ibv_pd* pd = NewStandInPd();
    ibv_cq* cq = ibv_create_cq(pd->context, 4, nullptr, nullptr, 0);
    constexpr int kQuitters = 6;  // their threads in the broker become spare
    std::vector<ibv_qp*> qps(kRanks + kQuitters);
    for (ibv_qp*& qp : qps) qp = CreateQp(pd, cq);
    ibv_qp* late = CreateQp(pd, cq);
    struct Shared {
      std::atomic<int> done;
      std::atomic<int> ranks;
    }& job = *static_cast<Shared*>(
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    SetFirmwareDelay(50ms);
    job.ranks = kRanks + kQuitters;
    for (int rank = 0; rank < job.ranks; ++rank) {
      if (fork() != 0) continue;
      while (rank < job.ranks && MoveToInit(qps[rank]) == 0) ++job.done;
      _exit(rank < job.ranks ? 1 : 0);
    }
    job.done = 0;
    EXPECT_TRUE(Eventually([&] { return job.done > 20 * kRanks; }));
    job.ranks = kRanks;
    std::this_thread::sleep_for(60ms);
    SetFirmwareDelay(6s);
    // By then the short sleeps are over.
    std::this_thread::sleep_for(500ms);
    EXPECT_TRUE(Eventually([] { return NicParameter("sleepers") == kRanks; }));
    job.ranks = 0;
    SetFirmwareDelay(0s);
    EXPECT_EQ(MoveToInit(late), 0);
    EXPECT_EQ(NicParameter("sleepers"), kRanks) << "a long sleep has ended first";
    for (int status = 0; wait(&status) > 0;) EXPECT_EQ(status, 0);
  });
}

// The kernel queries a QP to say whose it is.
TEST_P(Overlap, ConnectsToTheJobsOwnQpsSleepTogether) {
  const StandIns stand_ins;
  Confined("rdma.peers = 'self'", [] {
    ibv_pd* pd = NewStandInPd();
    ibv_cq* cq = ibv_create_cq(pd->context, 4, nullptr, nullptr, 0);
    ibv_ah_attr path{};
    path.port_num = 1;
    path.dlid = 7;
    std::vector<std::function<int()>> commands(5);
    for (auto& command : commands) {
      ibv_qp* qp = CreateQp(pd, cq);
      ASSERT_EQ(MoveToInit(qp), 0);
      command = [=] { return MoveToRtr(qp, qp->qp_num, path); };
    }
    ASSERT_EQ(commands.back()(), 0) << "the first connect reads the port";
    commands.pop_back();
    ExpectAllSleepAtOnce(commands);
  });
}

// A recount measures each region, so with so many it takes long.
constexpr size_t kManyRegions = 4000;

std::string RoomBesideMany(size_t pages) {
  return absl::StrCat("rdma.limits.pinned_memory = ", (kManyRegions + pages) * kPageBytes);
}

ibv_pd* WithManyRegions() {
  ibv_pd* pd = NewStandInPd();
  void* const page = RegisterPages(pd, 1)->addr;
  for (size_t i = 1; i < kManyRegions; ++i)
    EXPECT_NE(ibv_reg_mr(pd, page, kPageBytes, IBV_ACCESS_LOCAL_WRITE), nullptr);
  return pd;
}

// Asks for more than the limit so many times, and so recounts that often.
std::future<void> KeepRecounting(ibv_pd* pd, int times) {
  return std::async(std::launch::async, [=] {
    for (int i = 0; i < times; ++i) EXPECT_EQ(ErrorOf(RegisterPages(pd, 4 * kManyRegions)), ENOMEM);
  });
}

bool GoesOn(const std::future<void>& work) {
  return work.wait_for(0s) != std::future_status::ready;
}

TEST_P(Overlap, ARecountStallsNoOtherCommandAndMissesNothingThatTheyMake) {
  const StandIns stand_ins;
  Confined(RoomBesideMany(kManyRegions), [] {
    constexpr int kRecounts = 5;
    ibv_pd* pd = WithManyRegions();
    size_t made = 0;
    const std::future<void> recounts = KeepRecounting(pd, kRecounts);
    for (; GoesOn(recounts) && made < kManyRegions / 2; ++made)
      ASSERT_EQ(ErrorOf(RegisterPages(pd, 1)), 0);
    recounts.wait();
    std::cout << made << " regions were made meanwhile\n";
    EXPECT_GT(made, 10 * kRecounts);
    ExpectRoomForExactly(pd, kManyRegions - made);
  });
}

// They have the length of the failed ones, so a recount that lets them pass frees nothing.
TEST_P(Overlap, RegionsThatComeAndGoDuringARecountCostItsCallerNothing) {
  const StandIns stand_ins;
  Confined(RoomBesideMany(16 + 17), [] {
    ibv_pd* pd = WithManyRegions();
    for (int i = 0; i < 3; ++i) FailToRegister(pd, 8);
    const std::jthread churn([pd](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        ibv_mr* region = RegisterPages(pd, 8);
        ASSERT_EQ(ErrorOf(region), 0);
        ASSERT_EQ(ibv_dereg_mr(region), 0);
      }
    });
    EXPECT_EQ(ErrorOf(RegisterPages(pd, 17)), 0);
  });
}

TEST_P(Overlap, AContextThatIsClosedDuringARecountHasGoneWhenTheCloseReturns) {
  const StandIns stand_ins;
  Confined(RoomBesideMany(16), [] {
    ibv_pd* pd = WithManyRegions();
    ibv_pd* other = NewStandInPd();
    const long pinned = StatusField("VmPin");
    ASSERT_EQ(ErrorOf(RegisterPages(other, 2)), 0);
    const std::future<void> recounts = KeepRecounting(pd, 3);
    std::this_thread::sleep_for(20ms);
    EXPECT_EQ(ibv_close_device(other->context), 0);
    EXPECT_EQ(StatusField("VmPin"), pinned);
    recounts.wait();
    ExpectRoomForExactly(pd, 16);
  });
}

std::future<void> ReleaseSlowly(ibv_mr* region, std::chrono::seconds delay) {
  SetFirmwareDelay(delay);
  auto release = std::async(std::launch::async, [=] { EXPECT_EQ(ibv_dereg_mr(region), 0); });
  EXPECT_TRUE(Eventually([] { return NicParameter("sleepers") == 1; }));
  SetFirmwareDelay(0s);
  return release;
}

TEST_P(Overlap, ARegionWhoseReleaseSleepsHoldsNoRecountUpAndCountsOnce) {
  const StandIns stand_ins;
  Confined(kSixteenPages, [] {
    ibv_pd* pd = NewStandInPd();
    FailToRegister(pd, 8);
    const std::future<void> release = ReleaseSlowly(RegisterPages(pd, 4), 3s);
    ExpectRoomForExactly(pd, 16 - 4);
    EXPECT_TRUE(GoesOn(release));
    release.wait();
    ExpectRoomForExactly(pd, 4);
  });
}

// The kernel still lists that region, and the books still have its refund to make.
TEST_P(Overlap, AReleaseThatSleepsDoesNotKeepAFailedRegionOnTheBooks) {
  const StandIns stand_ins;
  Confined("rdma.limits.mrs = 2", [] {
    ibv_pd* pd = NewStandInPd();
    ibv_mr* const leaving = RegisterPages(pd, 1);
    FailToRegister(pd, 1);
    const std::future<void> release = ReleaseSlowly(leaving, 1s);
    EXPECT_EQ(ErrorOf(RegisterPages(pd, 1)), 0);
    release.wait();
    EXPECT_EQ(ErrorOf(RegisterPages(pd, 1)), 0);
    EXPECT_EQ(ErrorOf(RegisterPages(pd, 1)), ENOMEM);
  });
}

pid_t ThreadInFirmware() {
  for (const std::string& process : ListFolder("/proc")) {
    if (ReadWholeFile("/proc/" + process + "/comm").value_or("") != "rdmashim\n") continue;
    for (const std::string& thread : ListFolder("/proc/" + process + "/task")) {
      const std::string stack = ReadWholeFile("/proc/" + thread + "/stack").value_or("");
      if (absl::StrContains(stack, "nic_await_firmware")) return std::stoi(thread);
    }
  }
  return 0;
}

// Stops the broker's next thread that sleeps in firmware for a while, as it leaves the kernel.
void HoldNextSleeper() {
  ASSERT_TRUE(Eventually([] { return NicParameter("sleepers") == 1; }));
  const pid_t thread = ThreadInFirmware();
  ASSERT_EQ(ptrace(PTRACE_SEIZE, thread, 0, 0), 0);
  EXPECT_EQ(ptrace(PTRACE_INTERRUPT, thread, 0, 0), 0);
  EXPECT_EQ(waitpid(thread, nullptr, __WALL), thread);
  std::this_thread::sleep_for(3s);
  EXPECT_EQ(ptrace(PTRACE_DETACH, thread, 0, 0), 0);
}

TEST_P(Overlap, ADevxObjectCountsThoughItsHandlesLastDestroyIsNotedLate) {
  const StandIns stand_ins;
  const std::jthread holder = IsOuter() ? std::jthread(HoldNextSleeper) : std::jthread();
  Confined("rdma = {devx = 'vetted', limits.qps = 2}", [] {
    ibv_context* context = OpenDevx();
    const DevxQp first(context);
    SetFirmwareDelay(3s);
    const std::future<void> destroy = std::async(
        std::launch::async, [&] { EXPECT_EQ(mlx5dv_devx_obj_destroy(first.object), 0); });
    EXPECT_TRUE(Eventually([] { return NicParameter("sleepers") == 1; }));
    SetFirmwareDelay(0s);
    EXPECT_TRUE(Eventually([] { return NicParameter("sleepers") == 0; }));
    std::this_thread::sleep_for(200ms);
    EXPECT_TRUE(GoesOn(destroy));
    EXPECT_EQ(DevxQp(context).error, 0);
    destroy.wait();
    EXPECT_EQ(DevxQp(context).error, 0);
    EXPECT_EQ(DevxQp(context).error, ENOMEM);
  });
}

TEST_P(Overlap, AfterABurstTheBrokerIsSmallAndIdleAgain) {
  const StandIns stand_ins;
  Confined("", [] {
    constexpr int kProcesses = 64;
    const std::string broker = std::to_string(OwnBroker());
    const long threads = StatusField("Threads", broker);
    ibv_context* context = OpenDevice(kStandInNic);
    std::vector<ibv_pd*> pds(kProcesses);
    for (ibv_pd*& pd : pds) pd = ibv_alloc_pd(context);
    SetFirmwareDelay(8s);
    for (ibv_pd* pd : pds) {
      if (fork() == 0) _exit(ibv_dealloc_pd(pd));
    }
    EXPECT_TRUE(Eventually([] { return NicParameter("sleepers") == kProcesses; }));
    SetFirmwareDelay(0s);
    for (int status = 0; wait(&status) > 0;) EXPECT_EQ(status, 0);
    EXPECT_TRUE(Eventually([&] { return StatusField("Threads", broker) <= threads; }));
    sleep(1);
    const long wakeups = BrokerWakeUps();
    sleep(1);
    EXPECT_EQ(BrokerWakeUps(), wakeups);
    EXPECT_LT(StatusField("VmHWM", broker), 32 << 10) << "KiB";
    EXPECT_LT(StatusField("VmRSS", broker), 8 << 10) << "KiB";
  });
}

// Each thread holds two pages at a time, and another is always refused, and so always recounts.
struct Contest {
  Contest(ibv_pd* pd, int threads) {
    SetFirmwareDelay(300us);
    const std::jthread refused([pd](const std::stop_token& stop) {
      while (!stop.stop_requested()) ASSERT_EQ(ErrorOf(RegisterPages(pd, 17)), ENOMEM);
    });
    std::vector<std::jthread> workers;
    while (std::ssize(workers) < threads) workers.emplace_back([&] { Work(pd); });
  }

  void Work(ibv_pd* pd) {
    for (int round = 0; round < Rounds(40, 400); ++round) {
      ibv_mr* region = RegisterPages(pd, 2);
      if (region == nullptr) {
        ASSERT_EQ(errno, ENOMEM);
        ++refusals;
        continue;
      }
      EXPECT_LE(StatusField("VmPin"), 64) << "KiB";
      ASSERT_EQ(ibv_dereg_mr(region), 0);
    }
  }

  std::atomic<int> refusals = 0;
};

TEST_P(OverlapRaces, ThreadsThatFitAreNeverRefusedAndMoreNeverPassTheLimit) {
  const StandIns stand_ins;
  Inside({.policy = kSixteenPages, .env = {"RDMASHIM_LOG=error"}}, [] {
    ibv_pd* pd = NewStandInPd();
    EXPECT_EQ(Contest(pd, 8).refusals, 0);
    EXPECT_GT(Contest(pd, 12).refusals, 0);
    ExpectRoomForExactly(pd, 16);
  });
}

// The kernel hands a handle out again as soon as its object has gone.
TEST_P(OverlapRaces, DevxObjectsThatShareHandlesInTurnAreCountedExactly) {
  const StandIns stand_ins;
  Inside({.policy = "rdma = {devx = 'vetted', limits.qps = 8}", .env = {"RDMASHIM_LOG=error"}}, [] {
    ibv_context* context = OpenDevx();
    ASSERT_EQ(DevxQp(context).error, 0);
    SetFirmwareDelay(100us);
    std::vector<std::jthread> threads;
    while (threads.size() < 7) {
      threads.emplace_back([context] {
        for (int round = 0; round < Rounds(40, 400); ++round) {
          const DevxQp qp(context);
          ASSERT_EQ(qp.error, 0);
          ASSERT_EQ(mlx5dv_devx_obj_destroy(qp.object), 0);
        }
      });
    }
    threads.clear();
    for (int i = 0; i < 7; ++i) EXPECT_EQ(DevxQp(context).error, 0);
    EXPECT_EQ(DevxQp(context).error, ENOMEM);
  });
}

[[noreturn]] void ChurnUntilKilled(std::atomic<int>& rounds) {
  ibv_pd* pd = NewStandInPd();
  for (;; ++rounds) {
    if (ibv_mr* region = RegisterPages(pd, 5)) ibv_dereg_mr(region);
  }
}

TEST_P(OverlapRaces, RanksThatAreKilledInTheirSleepLeaveTheQuotaWhole) {
  const StandIns stand_ins;
  Inside({.policy = kSixteenPages, .env = {"RDMASHIM_LOG=error"}, .timeout = LongestTimeout()}, [] {
    ibv_pd* pd = NewStandInPd();
    ASSERT_EQ(ErrorOf(RegisterPages(pd, 3)), 0);
    SetFirmwareDelay(2ms);
    std::atomic<int>& rounds = SharedCounter();
    std::minstd_rand random(1);  // NOLINT(cert-msc*): the same storm each time
    std::array<pid_t, 4> ranks{};
    const auto end = [](pid_t rank) {
      if (rank != 0 && kill(rank, SIGKILL) == 0) waitpid(rank, nullptr, 0);
    };
    for (int kills = 0; kills < Rounds(24, 400); ++kills) {
      pid_t& rank = ranks[kills % ranks.size()];
      end(rank);
      rank = fork();
      if (rank == 0) ChurnUntilKilled(rounds);
      const int awaited = rounds + 1 + static_cast<int>(random() % 32);
      ASSERT_TRUE(Eventually([&] { return rounds >= awaited; }));
    }
    std::ranges::for_each(ranks, end);
    // A command that a dead rank left in the broker keeps its context until it ends.
    EXPECT_TRUE(Eventually([&] { return RegisterPages(pd, 13) != nullptr; }));
    EXPECT_EQ(ErrorOf(RegisterPages(pd, 1)), ENOMEM);
  });
}

}  // namespace
}  // namespace rdmashim::test
