// Giving back regions, UMEMs and devices.
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <sys/ioctl.h>

#include <csignal>
#include <thread>

#include "tests/guest/devx.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/requests.h"
#include "tests/guest/standin.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::test {
namespace {

using testing::IsEmpty;

RDMASHIM_USER_SUITE(Release);
RDMASHIM_ROOT_SUITE(ReleaseRaces);

constexpr size_t kQuarterMebibyte = 1 << 18;

ibv_mr* RegisterQuarter(ibv_pd* pd, void* buffer = aligned_alloc(4096, kQuarterMebibyte)) {
  return ibv_reg_mr(pd, buffer, kQuarterMebibyte, IBV_ACCESS_LOCAL_WRITE);
}

// While it lives the ledger cannot recount, as a child has a context that its parent has closed.
class ContextOutOfReach {
 public:
  ContextOutOfReach() {
    ibv_context* context = OpenDevice(kStandInNic);
    child_ = fork();
    if (child_ == 0) _exit(pause());
    ibv_close_device(context);
  }
  ContextOutOfReach(const ContextOutOfReach&) = delete;
  ContextOutOfReach& operator=(const ContextOutOfReach&) = delete;
  ~ContextOutOfReach() { kill(child_, SIGKILL); }

 private:
  pid_t child_;
};

TEST_P(Release, TheStandInNoticesARegionThatAnotherProcessReleases) {
  const StandIns stand_ins;
  Inside({.mode = Mode::kNative}, [] {
    const StandInLink link;
    // The kernel takes an ioctl from any process that has the file.
    InChild([&] {
      verbs::Builder destroy(RDMA_DRIVER_MLX5, UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY);
      EXPECT_EQ(
          ioctl(link.context->cmd_fd, RDMA_VERBS_IOCTL, &destroy.Handle(0, link.host_mr->handle)),
          0);
    });
    EXPECT_EQ(NicParameter("leaked_pins"), 1);
  });
}

TEST_P(Release, NoCommandReleasesARegionOutsideItsProcess) {
  const StandIns stand_ins;
  for (const char* policy : {"", "rdma.limits = {mrs = 9, pinned_memory = '9MiB'}"}) {
    NativeAndConfined(policy, [](bool /*confined*/) {
      const StandInLink link;
      EXPECT_EQ(ibv_dereg_mr(RegisterQuarter(link.pd)), 0);
      const struct {
        ib_uverbs_cmd_hdr header;
        uint32_t handle;
      } written = {{IB_USER_VERBS_CMD_DEREG_MR, 3, 0}, RegisterQuarter(link.pd)->handle};
      EXPECT_EQ(write(link.context->cmd_fd, &written, sizeof written), sizeof written);
      // The broker's own commands, while regions live, and then a close that takes those along.
      RegisterQuarter(link.pd);
      for (ibv_qp* qp : link.qps) EXPECT_EQ(ibv_destroy_qp(qp), 0);
      EXPECT_EQ(ibv_destroy_cq(link.cq), 0);
      EXPECT_EQ(ibv_dealloc_pd(link.pd), EBUSY);
      EXPECT_EQ(ibv_close_device(link.context), 0);
      EXPECT_EQ(StatusField("VmPin"), 0);
      RegisterQuarter(ibv_alloc_pd(OpenDevice(kStandInNic)));  // and an exit that does
    });
    if (!IsOuter()) continue;
    std::ignore = Log().Read();
    EXPECT_EQ(NicParameter("leaked_pins"), 0) << policy;
  }
}

TEST_P(Release, QuotaComesBackWhileNoRecountIsPossible) {
  const StandIns stand_ins;
  const Outcome outcome = Confined("rdma.limits = {mrs = 2, pinned_memory = '512KiB'}", [] {
    const ContextOutOfReach forked;
    ibv_context* context = OpenDevx();
    ibv_pd* pd = ibv_alloc_pd(context);
    void* buffer = aligned_alloc(4096, kQuarterMebibyte);
    const auto pin = [&] { return mlx5dv_devx_umem_reg(context, buffer, kQuarterMebibyte, 1); };
    for (int round = 0; round < 10; ++round) {
      ibv_mr* region = RegisterQuarter(pd, buffer);
      mlx5dv_devx_umem* umem = pin();
      ASSERT_TRUE(region != nullptr && umem != nullptr) << round;
      EXPECT_EQ(ibv_dereg_mr(region) | mlx5dv_devx_umem_dereg(umem), 0);
    }
    EXPECT_TRUE(pin() != nullptr && pin() != nullptr);
    EXPECT_EQ(ErrorOf(pin()), ENOMEM);
  });
  EXPECT_EQ(outcome.Messages().size(), IsOuter() ? 1 : 0) << outcome;
}

TEST_P(Release, AUmemInAContextOutOfReachStaysCharged) {
  const StandIns stand_ins;
  Confined("rdma.limits.pinned_memory = '512KiB'", [] {
    RawClient client;
    client.MapSlot(0);
    const auto open_devx = [&] {
      const int fd = client.Open("/dev/infiniband/uverbs2");
      const std::array<uint32_t, 8> asks_for_devx = {0, 0, 1};
      verbs::Builder request(RDMA_DRIVER_MLX5, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
      EXPECT_EQ(client.Sealed(fd, request.In(UVERBS_ATTR_UHW_IN, verbs::BytesOf(asks_for_devx))),
                0);
      return fd;
    };
    const auto pin = [&](int fd, uint64_t size) {
      using verbs::vendor::V;
      uint32_t id = 0;
      verbs::Builder request(RDMA_DRIVER_MLX5, verbs::vendor::kMlx5DevxUmem, V(0));
      request.Add(V(0), 0, 0)
          .Constant(V(1), reinterpret_cast<uintptr_t>(aligned_alloc(4096, size)));
      const long result =
          client.Sealed(fd, request.Constant(V(2), size).Add(V(3), 4, 1).Out(V(4), id));
      client.Call(protocol::Op::kDone, -1);
      return result;
    };
    const int hidden = open_devx();
    const int open = open_devx();
    client.Call(protocol::Op::kClose, hidden);
    EXPECT_EQ(pin(hidden, kQuarterMebibyte), 0);
    EXPECT_EQ(pin(open, 4096), 0);
    EXPECT_EQ(pin(open, kQuarterMebibyte), -ENOMEM);
    EXPECT_EQ(pin(open, kQuarterMebibyte - 4096), 0);
  });
}

TEST_P(Release, ADeregistrationThatDoesNotHappenRefundsNothing) {
  Confined("rdma.limits.mrs = 1", [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    const int other = client.OpenContext(kNode0);
    AllocPd pd;
    ASSERT_EQ(client.Sealed(fd, pd.ioctl), 0);
    RegMr region;
    region.command.start = region.command.hca_va = reinterpret_cast<uintptr_t>(&pd);
    region.command.length = 8;
    region.command.pd_handle = pd.response.pd_handle;
    ASSERT_EQ(client.Sealed(fd, region.ioctl), 0);
    const Destroy destroy(UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, region.response.mr_handle);
    // The broker takes this number for the first file, and the kernel for the other.
    const int kept = dup(fd);
    syscall(SYS_dup2, other, fd);
    EXPECT_EQ(client.Sealed(fd, destroy.ioctl), -ENOENT);
    client.Call(protocol::Op::kDone, -1);
    syscall(SYS_dup2, kept, fd);
    EXPECT_EQ(client.Sealed(fd, region.ioctl), -ENOMEM);
    EXPECT_EQ(client.Sealed(fd, destroy.ioctl), 0);
    EXPECT_EQ(client.Sealed(fd, destroy.ioctl), -ENOENT);
    EXPECT_EQ(client.Sealed(fd, region.ioctl), 0);
    EXPECT_EQ(client.Sealed(fd, region.ioctl), -ENOMEM);
  });
}

// rxe cannot take its device from a program, so the removal waits for every file of it.
TEST_P(Release, AnIdleJobDoesNotHoldUpTheRemovalOfADeviceThatItHasClosed) {
  for (const char* use : {"ibv_devinfo -d hca >/dev/null", "true 3<>/dev/infiniband/uverbs2"}) {
    const HostChange link(
        "ip link add vn type dummy; ip link set vn up; rdma link add hca type rxe netdev vn; "
        "chmod 666 /dev/infiniband/*",
        "ip link del vn");
    std::optional<Child> removal;
    const auto remove = [&] {
      removal.emplace(
          Launch{.argv = {"sh", "-c", "rdma link del hca && echo gone"}, .mode = Mode::kNative});
      EXPECT_TRUE(
          Eventually([&] { return removal->OutputSoFar() == "gone\n"; }, std::chrono::seconds(15)))
          << use;
    };
    EXPECT_EQ(RunAround({.user = GetParam()}, std::string(use) + " || exit", remove, "true").status,
              0);
  }
}

// The stand-in hands a key out again at once, as mlx5's cache may, and the kernel a handle.
TEST_P(ReleaseRaces, ThreadsThatRegisterOneBufferInTurnAreRefundedExactly) {
  const StandIns stand_ins;
  const Outcome outcome = Confined("rdma.limits = {mrs = 4, pinned_memory = '1MiB'}", [] {
    const ContextOutOfReach forked;
    ibv_pd* pd = ibv_alloc_pd(OpenDevice(kStandInNic));
    void* buffer = aligned_alloc(4096, kQuarterMebibyte);
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < Rounds(150, 2000); ++round) {
          ibv_mr* region = RegisterQuarter(pd, buffer);
          ASSERT_NE(region, nullptr) << round;
          ASSERT_EQ(ibv_dereg_mr(region), 0);
        }
      });
    }
  });
  EXPECT_THAT(outcome.Messages(), IsEmpty());
}

// A query holds the region, and the kernel fails a deregistration that meets one.
TEST_P(ReleaseRaces, ARecountMakesNoDeregistrationFail) {
  Confined("rdma.limits.pinned_memory = '1MiB'", [] {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    std::array<char, 8> bytes{};
    const std::jthread recounter([&](const std::stop_token& stop) {
      while (!stop.stop_requested())
        EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, bytes.data(), 2 << 20, 1)), ENOMEM);
    });
    for (int round = 0; round < Rounds(20, 300); ++round) {
      std::array<ibv_mr*, 50> regions{};
      for (ibv_mr*& region : regions) region = ibv_reg_mr(pd, bytes.data(), bytes.size(), 1);
      for (ibv_mr* region : regions) ASSERT_EQ(ibv_dereg_mr(region), 0);
    }
  });
}

}  // namespace
}  // namespace rdmashim::test
