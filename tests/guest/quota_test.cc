// Every kind of limit, against the kernel's own lists.
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <random>
#include <thread>

#include "broker/rdma/uverbs/uverbs.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/requests.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

RDMASHIM_GUEST_SUITE(Quota);
RDMASHIM_GUEST_SUITE(QuotaRaces);
RDMASHIM_ROOT_SUITE(RootQuota);

constexpr size_t kPage = 4096;

char* Pages(size_t count) {
  return static_cast<char*>(
      mmap(nullptr, count * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

TEST_P(Quota, DeviceQueriesReportTheLimits) {
  Confined(
      "rdma.limits = {pds = 1, mrs = 2, cqs = 3, qps = 4, srqs = 5, ahs = 99999999, pinned_memory "
      "= '1MiB'}",
      [] {
        ibv_context* context = OpenDevice();
        ibv_device_attr_ex extended{};
        ibv_device_attr plain{};
        ASSERT_EQ(
            ibv_query_device_ex(context, nullptr, &extended) | ibv_query_device(context, &plain),
            0);
        for (const ibv_device_attr& attr : {plain, extended.orig_attr}) {
          EXPECT_THAT(
              (std::array{attr.max_pd, attr.max_mr, attr.max_cq, attr.max_qp, attr.max_srq}),
              ElementsAre(1, 2, 3, 4, 5));
          EXPECT_EQ(attr.max_ah, 32767) << "the device's own is lower";
          EXPECT_EQ(attr.max_mr_size, 1 << 20);
        }
      });
}

TEST_P(Quota, ReadsDifferentlyFromTheMemlockLimit) {
  const Outcome outcome = Confined("rdma.limits.pinned_memory = '1MiB'", [] {
    const rlimit limit = {16 * kPage, 16 * kPage};
    setrlimit(RLIMIT_MEMLOCK, &limit);
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, Pages(512), 512 * kPage, 0)), ENOMEM);
    EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, Pages(32), 32 * kPage, 0)), IsRoot() ? 0 : ENOMEM);
  });
  const std::vector<std::string> lines = outcome.Messages();
  ASSERT_EQ(lines.size(), IsRoot() ? 1 : 2);
  EXPECT_THAT(lines[0], AllOf(HasSubstr("quota rdma.limits.pinned_memory is 1MiB"),
                              Not(HasSubstr("memlock"))));
  if (IsRoot()) return;
  EXPECT_THAT(lines[1], AllOf(HasSubstr("memlock limit is 64 KiB"), Not(HasSubstr("quota"))));
}

TEST_P(QuotaRaces, PinnedMemoryNeverOvershootsUnderChurn) {
  Confined("rdma.limits = {pinned_memory = '64KiB', ahs = 3}", [] {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    std::atomic<int> granted = 0;
    std::atomic<int> handles = 0;
    std::vector<std::jthread> threads(6);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        char* memory = Pages(8);
        ibv_ah_attr path = PathTo(kAddress0);
        for (size_t round = 0; round < 60; ++round) {
          ibv_mr* region = ibv_reg_mr(pd, memory + round % 2, (round % 7 + 1) * kPage, 0);
          ibv_ah* handle = ibv_create_ah(pd, &path);
          EXPECT_LE(handles += handle != nullptr ? 1 : 0, 3);
          EXPECT_LE(StatusField("VmPin"), 64);
          if (region != nullptr) granted += ibv_dereg_mr(region) + 1;
          if (handle == nullptr) continue;
          --handles;
          ibv_destroy_ah(handle);
        }
      });
    }
    threads.clear();
    EXPECT_GT(granted, 0);
    EXPECT_LT(granted, 360) << "the limit was never met";
    EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, Pages(16), 16 * kPage, 0)), 0) << "all of it came back";
  });
}

TEST_P(Quota, ReregisteringALargerRangeIsCharged) {
  NativeAndConfined("rdma.limits.pinned_memory = '16KiB'", [](bool confined) {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    char* memory = Pages(8);
    Invoked<ib_uverbs_rereg_mr, ib_uverbs_rereg_mr_resp, IB_USER_VERBS_CMD_REREG_MR> rereg;
    rereg.command.mr_handle = ibv_reg_mr(pd, memory, kPage, 0)->handle;
    rereg.command.flags = IBV_REREG_MR_CHANGE_TRANSLATION;
    rereg.command.start = rereg.command.hca_va = reinterpret_cast<uintptr_t>(memory);
    // rxe cannot move a region, so a request that reaches it gets EOPNOTSUPP.
    for (const size_t pages : {8, 3}) {
      rereg.command.length = pages * kPage;
      EXPECT_EQ(ErrorOf(ioctl(pd->context->cmd_fd, RDMA_VERBS_IOCTL, &rereg.ioctl)),
                confined && pages == 8 ? ENOMEM : EOPNOTSUPP);
    }
    EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, memory, 3 * kPage, 0)), 0);
  });
}

TEST_P(RootQuota, AFullListEarnsNoRefund) {
  Confined("rdma.limits.pds = 16385", [] {
    ibv_context* context = OpenDevice();
    int taken = 0;
    while (taken < 16400 && ibv_alloc_pd(context) != nullptr) ++taken;
    EXPECT_EQ(taken, 16385);
  });
}

// The property test.

enum Kind : uint8_t { kPds, kMrs, kCqs, kQps, kSrqs, kAhs, kContexts, kPinned, kKinds };
constexpr std::array<const char*, kKinds> kNames = {"pds",  "mrs", "cqs",      "qps",
                                                    "srqs", "ahs", "contexts", "pinned_memory"};
constexpr std::array<uint16_t, kContexts> kObjects = {UVERBS_OBJECT_PD,  UVERBS_OBJECT_MR,
                                                      UVERBS_OBJECT_CQ,  UVERBS_OBJECT_QP,
                                                      UVERBS_OBJECT_SRQ, UVERBS_OBJECT_AH};
using Counts = std::array<uint64_t, kKinds>;
constexpr Counts kLimits = {6, 4, 6, 3, 2, 2, 3, 10 * kPage};

enum class Action : uint8_t { kCreate, kFail, kDestroy, kReopen, kFork };

struct Order {
  Action action;
  Kind kind;
  uint32_t pages;
};
struct Report {
  int error;
  Counts counts;
};

// A process with at most one context, which does as it is told and reports the kernel's lists.
class Worker {
 public:
  Report Do(const Order& order) {
    errno = 0;
    int error = 0;
    if (order.action == Action::kReopen) error = Reopen(order.pages % 2 == 0 ? "rxe0" : "rxe1");
    if (order.action == Action::kFork) InChild([] {});  // it holds the context's fd, and lets go
    if (order.action == Action::kDestroy) Destroy(order.kind);
    if (cq_ == nullptr) return {order.action == Action::kReopen ? error : ENOENT, Count()};
    if (order.action <= Action::kFail) error = Create(order);
    return {error, Count()};
  }

 private:
  int Reopen(const std::string& name) {
    // A mapped queue would keep the context alive. The close takes the other kinds with it.
    for (const Kind kind : {kQps, kSrqs, kCqs}) {
      while (!destroyers_[kind].empty()) Destroy(kind);
    }
    if (cq_ != nullptr) ibv_destroy_cq(cq_);
    if (context_ != nullptr) ibv_close_device(context_);
    destroyers_ = {};
    cq_ = nullptr;
    context_ = ibv_open_device(ibv_get_device_list(nullptr)[name == "rxe1" ? 1 : 0]);
    pd_ = context_ == nullptr ? nullptr : ibv_alloc_pd(context_);
    cq_ = pd_ == nullptr ? nullptr : ibv_create_cq(context_, 1, nullptr, nullptr, 0);
    return ErrorOf(cq_);
  }

  template <typename Object>
  int Keep(Kind kind, Object* object, int (*destroy)(Object*)) {
    if (object != nullptr) destroyers_[kind].emplace_back([=] { return destroy(object); });
    return ErrorOf(object);
  }

  // A failing create is one that the policy has nothing against, and the kernel has.
  int Create(const Order& order) {
    const bool fail = order.action == Action::kFail;
    ibv_pd bad_pd = *pd_;
    bad_pd.handle = 9999;
    ibv_pd* pd = fail ? &bad_pd : pd_;
    ibv_srq_init_attr queue{.srq_context = nullptr, .attr = {1, 1, 0}};
    ibv_ah_attr path =
        PathTo(context_->device->name == std::string("rxe0") ? kAddress0 : kAddress1);
    switch (order.kind) {
      case kPds:
        return fail ? EINVAL : Keep(kPds, ibv_alloc_pd(context_), ibv_dealloc_pd);
      case kMrs:
        return Keep(kMrs, ibv_reg_mr(pd, memory_, order.pages * kPage, 0), ibv_dereg_mr);
      case kCqs:
        return Keep(kCqs, ibv_create_cq(context_, fail ? 1 << 30 : 1, nullptr, nullptr, 0),
                    ibv_destroy_cq);
      case kQps:
        return Keep(kQps, CreateQp(pd, cq_), ibv_destroy_qp);
      case kSrqs:
        return Keep(kSrqs, ibv_create_srq(pd, &queue), ibv_destroy_srq);
      default:
        return Keep(kAhs, ibv_create_ah(pd, &path), ibv_destroy_ah);
    }
  }

  void Destroy(Kind kind) {
    if (destroyers_[kind].empty()) return;
    EXPECT_EQ(destroyers_[kind].back()(), 0);
    destroyers_[kind].pop_back();
  }

  [[nodiscard]] Counts Count() const {
    Counts counts{};
    counts[kPinned] = static_cast<uint64_t>(StatusField("VmPin")) * 1024;
    if (context_ == nullptr) return counts;
    counts[kContexts] = 1;
    for (size_t kind = 0; kind < kObjects.size(); ++kind) {
      counts[kind] =
          broker::Uverbs{context_->cmd_fd, RDMA_DRIVER_RXE}.List(kObjects[kind]).value().size();
    }
    return counts;
  }

  ibv_context* context_ = nullptr;
  ibv_pd* pd_ = nullptr;
  ibv_cq* cq_ = nullptr;
  char* memory_ = Pages(4);
  std::array<std::vector<std::function<int()>>, kKinds> destroyers_;
};

class Remote {
 public:
  Remote() {
    std::array<int, 2> pair{};
    socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair.data());
    link_ = UniqueFd(pair[0]);
    const UniqueFd theirs(pair[1]);
    pid_ = fork();
    if (pid_ != 0) return;
    Worker worker;
    for (Order order{}; read(theirs.get(), &order, sizeof order) > 0;) {
      const Report report = worker.Do(order);
      if (testing::Test::HasFailure()) break;
      std::ignore = write(theirs.get(), &report, sizeof report);
    }
    _exit(1);
  }
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;
  ~Remote() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  int Do(const Order& order) {
    EXPECT_EQ(write(link_.get(), &order, sizeof order), sizeof order);
    EXPECT_EQ(read(link_.get(), &last, sizeof last), sizeof last);
    return last.error;
  }

  Report last{};

 private:
  UniqueFd link_;
  pid_t pid_ = 0;
};

TEST_P(Quota, TheLedgerAgreesWithTheKernelAfterEveryRandomStep) {
  std::string policy = "[rdma.limits]\n";
  for (size_t kind = 0; kind < kKinds; ++kind) {
    policy += kNames[kind] + (" = " + std::to_string(kLimits[kind])) + "\n";
  }
  Inside({.policy = policy, .env = {"RDMASHIM_LOG=error"}}, [] {
    DeviceNames();  // loads the providers once, for all the workers
    const char* given = getenv("RDMASHIM_TEST_SEED");
    std::mt19937 random(given != nullptr ? std::stoul(given)
                                         : static_cast<unsigned>(GetParam()) + 1);
    std::array<std::optional<Remote>, 4> workers;
    Counts total{};
    std::map<int, int> outcomes;
    for (int step = 0; step < Rounds(150, 300) && !HasFailure(); ++step) {
      SCOPED_TRACE(testing::Message() << "step " << step);
      std::optional<Remote>& worker = workers[random() % workers.size()];
      const auto roll = random() % 20;
      Order order = {roll < 11   ? Action::kCreate
                     : roll < 14 ? Action::kFail
                     : roll < 17 ? Action::kDestroy
                     : roll < 18 ? Action::kFork
                                 : Action::kReopen,
                     static_cast<Kind>(random() % kContexts),
                     static_cast<uint32_t>(random() % 4 + 1)};
      if (!worker || roll == 19) {
        worker.emplace();  // which kills the one before
        order.action = Action::kReopen;
      }
      const int error = worker->Do(order);
      if (order.action == Action::kCreate && error != ENOENT) {
        const bool fits =
            total[order.kind] < kLimits[order.kind] &&
            (order.kind != kMrs || total[kPinned] + order.pages * kPage <= kLimits[kPinned]);
        EXPECT_EQ(error, fits ? 0 : ENOMEM) << kNames[order.kind];
        ++outcomes[error];
      }
      total = {};
      for (const std::optional<Remote>& one : workers) {
        for (size_t kind = 0; one && kind < kKinds; ++kind) total[kind] += one->last.counts[kind];
      }
      const Json ledger = OwnStatus()["limits"];
      for (size_t kind = 0; kind < kKinds; ++kind) {
        EXPECT_EQ(ledger[kNames[kind]]["used"], total[kind]) << kNames[kind];
        EXPECT_LE(total[kind], kLimits[kind]) << kNames[kind];
      }
    }
    EXPECT_GT(outcomes[0], 10);
    EXPECT_GT(outcomes[ENOMEM], 10);
  });
}

TEST_P(Quota, BriefUnalignedRegionsLeaveNoChargeBesideAlignedOnes) {
  Confined("rdma.limits.pinned_memory = '88KiB'", [] {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    alignas(4096) static std::array<char, 8192> pages;
    int held = 0;
    while (ibv_reg_mr(pd, pages.data(), 4096, 0) != nullptr) {
      ++held;
      ibv_mr* brief = ibv_reg_mr(pd, &pages[64], 4096, 0);
      EXPECT_EQ(brief != nullptr, held <= 20) << held;
      if (brief != nullptr) ibv_dereg_mr(brief);
    }
    EXPECT_EQ(held, 22);
    EXPECT_EQ(StatusField("VmPin"), 88);
  });
}

}  // namespace
}  // namespace rdmashim::test
