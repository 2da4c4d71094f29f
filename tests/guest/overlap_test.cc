// Commands that sleep in the stand-in NIC's firmware, and what goes on meanwhile.
#include <sys/mman.h>
#include <sys/wait.h>

#include <atomic>
#include <fstream>
#include <future>
#include <random>
#include <thread>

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

// A recount waits for the release of a region that it has listed, so that sleep holds it open.
struct HeldRecount {
  // Has 4 pages in that release and 8 that were never pinned, and then asks for `pages` more.
  HeldRecount(ibv_pd* pd, size_t pages) {
    ibv_mr* const leaving = RegisterPages(pd, 4);
    FailToRegister(pd, 8);
    SetFirmwareDelay(3s);
    release = std::async(std::launch::async, ibv_dereg_mr, leaving);
    EXPECT_TRUE(Eventually([] { return NicParameter("sleepers") == 1; }));
    SetFirmwareDelay(0s);
    request = std::async(std::launch::async, [=] { return ErrorOf(RegisterPages(pd, pages)); });
    EXPECT_EQ(request.wait_for(500ms), std::future_status::timeout);
  }

  [[nodiscard]] bool GoesOn() const { return request.wait_for(0s) == std::future_status::timeout; }

  std::future<int> release;
  std::future<int> request;
};

TEST_P(Overlap, ARecountStallsNoOtherCommandAndMissesNothingThatTheyMake) {
  const StandIns stand_ins;
  Confined(kSixteenPages, [] {
    ibv_pd* pd = NewStandInPd();
    HeldRecount recount(pd, 8);
    EXPECT_EQ(ibv_dealloc_pd(ibv_alloc_pd(pd->context)), 0);
    EXPECT_EQ(ibv_dereg_mr(RegisterPages(pd, 1)), 0);
    EXPECT_EQ(ErrorOf(RegisterPages(pd, 3)), 0);
    EXPECT_TRUE(recount.GoesOn());
    EXPECT_EQ(recount.release.get(), 0);
    EXPECT_EQ(recount.request.get(), 0);
    ExpectRoomForExactly(pd, 16 - 8 - 3);
  });
}

// The regions that come and go have the length of the failed one, so the first recount keeps that.
TEST_P(Overlap, WhatComesAndGoesDuringARecountCostsItsCallerNothing) {
  const StandIns stand_ins;
  Confined("rdma.limits.pinned_memory = '80KiB'", [] {
    ibv_pd* pd = NewStandInPd();
    HeldRecount recount(pd, 20);
    EXPECT_EQ(ibv_dereg_mr(RegisterPages(pd, 8)), 0);
    EXPECT_TRUE(recount.GoesOn());
    EXPECT_EQ(recount.request.get(), 0);
  });
}

TEST_P(Overlap, AContextThatIsClosedDuringARecountHasGoneWhenTheCloseReturns) {
  const StandIns stand_ins;
  Confined(kSixteenPages, [] {
    ibv_pd* pd = NewStandInPd();
    ibv_pd* other = NewStandInPd();
    ASSERT_EQ(ErrorOf(RegisterPages(other, 2)), 0);
    HeldRecount recount(pd, 17);
    EXPECT_EQ(ibv_close_device(other->context), 0);
    EXPECT_EQ(StatusField("VmPin"), 0);
    EXPECT_EQ(recount.request.get(), ENOMEM);
    ExpectRoomForExactly(pd, 16);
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
    EXPECT_TRUE(Eventually([&] { return StatusField("Threads", broker) <= threads + 1; }));
    sleep(1);
    const long wakeups = BrokerWakeUps();
    sleep(1);
    EXPECT_EQ(BrokerWakeUps(), wakeups);
    if (getenv("RDMASHIM_TEST_BUILD") != nullptr) return;  // a sanitizer's memory would count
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
      if ((rank = fork()) == 0) ChurnUntilKilled(rounds);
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
