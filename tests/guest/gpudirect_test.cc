// From the export to the NIC, on the stand-ins.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <filesystem>
#include <numeric>
#include <set>
#include <thread>

#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/standin.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_GUEST_SUITE(GpuDirect);
RDMASHIM_ROOT_SUITE(GpuDirectRoot);
RDMASHIM_ROOT_SUITE(ExportRaces);

constexpr size_t kSize = 8192;
constexpr uint64_t kIova = 0x7000000;

void ExpectBothWays(StandInLink& link, const ibv_mr* mr, uint64_t address, std::span<char> gpu) {
  ASSERT_NE(mr, nullptr) << errno;
  std::iota(gpu.begin(), gpu.end(), 1);
  ASSERT_EQ(link.Transfer(IBV_WR_RDMA_READ, mr, address, gpu.size()), IBV_WC_SUCCESS);
  EXPECT_TRUE(std::ranges::equal(gpu, std::span(link.host).first(gpu.size())));
  std::iota(link.host.begin(), link.host.end(), 77);
  ASSERT_EQ(link.Transfer(IBV_WR_RDMA_WRITE, mr, address, gpu.size()), IBV_WC_SUCCESS);
  EXPECT_TRUE(std::ranges::equal(gpu, std::span(link.host).first(gpu.size())));
}

TEST_P(GpuDirect, TheNicReadsAndWritesGpuMemoryAfterTheFdIsClosed) {
  const StandIns hardware;
  const Outcome outcome = NativeAndConfined("", [](bool /*confined*/) {
    GpuClient gpu;
    StandInLink link;
    const std::span<char> memory = gpu.Memory(1, kSize);
    const int fd = gpu.ExportWhole(1, kSize);
    EXPECT_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
    const ibv_mr* mr = ibv_reg_dmabuf_mr(link.pd, 0, kSize, kIova, fd, kReadWrite);
    close(fd);
    ExpectBothWays(link, mr, kIova, memory);
  });
  EXPECT_THAT(outcome.Messages(), IsEmpty());
}

TEST_P(GpuDirect, AnExportIsAppendedToInBothLayouts) {
  for (const size_t layout : {2600, 2608}) {
    const StandIns hardware(layout == 2600 ? "550.163.01" : "595.45.04");
    NativeAndConfined("", [&](bool /*confined*/) {
      GpuClient first;
      GpuClient second;
      StandInLink link;
      const std::span<char> low = first.Memory(1, kSize);
      const std::span<char> high = second.Memory(2, kSize);
      Export create = first.Request(1, kSize, layout);
      create.head().totalObjects = 2;
      create.head().totalSize = 2 * kSize;
      ASSERT_EQ(ioctl(first.gpu, create.request(), create.words.data()), 0);
      ASSERT_EQ(create.status(), 0);
      const int fd = create.head().fd;
      for (const auto& [target, status] :
           {std::pair(999, 0x59), {first.gpu, 0x59}, {fd, 0}, {fd, 0x17}}) {
        Export append = second.Request(2, kSize, layout);
        append.head().fd = target;
        append.head().index = 1;
        ASSERT_EQ(ioctl(first.gpu, append.request(), append.words.data()), 0);
        EXPECT_EQ(append.status(), status);
        EXPECT_EQ(append.head().fd, target);
      }
      EXPECT_EQ(ErrorOf(ioctl(first.control, create.request(), create.words.data())), EINVAL);
      const ibv_mr* mr = ibv_reg_dmabuf_mr(link.pd, 0, 2 * kSize, kIova, fd, kReadWrite);
      ExpectBothWays(link, mr, kIova, low);
      ExpectBothWays(link, mr, kIova + kSize, high);
    });
  }
}

TEST_P(GpuDirect, ThePeermemRouteIsAPlainRegistration) {
  const StandIns hardware;
  NativeAndConfined("gpu.dmabuf = false", [](bool /*confined*/) {
    GpuClient gpu;
    StandInLink link;
    const std::span<char> memory = gpu.Memory(1, kSize);
    ExpectBothWays(link, ibv_reg_mr(link.pd, memory.data(), kSize, kReadWrite),
                   reinterpret_cast<uintptr_t>(memory.data()), memory);
  });
}

TEST_P(GpuDirect, QueuesArePinnedFromTheProgram) {
  const StandIns hardware;
  NativeAndConfined("", [](bool confined) {
    ibv_context* context = OpenDevice(kStandInNic);
    const long before = StatusField("VmPin");
    ASSERT_NE(ibv_create_cq(context, 4095, nullptr, nullptr, 0), nullptr);
    EXPECT_EQ(StatusField("VmPin") - before, 4096 * 64 / 1024 + 4);
    EXPECT_EQ(confined ? StatusField("VmPin", std::to_string(OwnBroker())) : 0, 0);
  });
}

TEST_P(GpuDirect, TheDataPathMakesNoSystemCallAndWakesNoBroker) {
  const StandIns hardware;
  Confined("", [] {
    StandInLink link;
    std::array<char, 64> target{};
    const ibv_mr* mr = ibv_reg_mr(link.pd, target.data(), target.size(), kReadWrite);

    sleep(1);  // for the broker's spare threads to settle
    const long before = BrokerWakeUps();
    std::atomic<int> done = 0;
    std::thread([&] {
      ForbidSyscalls();
      while (done < 500 &&
             link.Transfer(IBV_WR_RDMA_WRITE, mr, reinterpret_cast<uintptr_t>(target.data()), 64) ==
                 IBV_WC_SUCCESS) {
        ++done;
      }
      syscall(SYS_exit, 0);
    }).join();
    EXPECT_EQ(done, 500);
    EXPECT_EQ(BrokerWakeUps(), before);
  });
}

TEST_P(GpuDirectRoot, StockPerftestRunsOnMappedQueuesUnderALidRule) {
  const StandIns hardware;
  for (const auto& [program, lids] : {std::pair("ib_write_bw", "7"),
                                      {"ib_read_bw", "7"},
                                      {"ib_send_bw", "7"},
                                      {"ib_write_bw", "8-9"}}) {
    const uint16_t port = FreshPort();
    const Launch server = {
        .argv = {program, "-d", kStandInNic, "-n", "50", "-p", std::to_string(port)},
        .policy = std::string("rdma.peers = 'lid:") + lids + "'"};
    Launch client = server;
    client.argv.emplace_back("127.0.0.1");
    const Pair pair = RunPair(server, client, port);
    const bool listed = lids[0] == '7';
    EXPECT_EQ(pair.client.status == 0, listed) << pair.client << pair.server;
    EXPECT_EQ((pair.client.err + pair.server.err).find("rdmashim: ") == std::string::npos, listed);
  }
}

TEST_P(GpuDirect, WithDmabufOffNoRouteExports) {
  const StandIns hardware;
  for (const char* policy : {"gpu.dmabuf = false", "rdma.devices = []"}) {
    const Outcome outcome = NativeAndConfined(policy, [](bool confined) {
      GpuClient gpu;
      gpu.Memory(1, kSize);
      const auto expect = [&](const char* route, const std::function<void(Export&)>& attempt) {
        Export request = gpu.Request(1, kSize);
        const long served = GpuRequestsServed();
        attempt(request);
        EXPECT_EQ(request.head().fd < 0, confined) << route;
        return std::pair(request.status(), GpuRequestsServed() - served);
      };
      const auto raw = [&](uint64_t request, void* argument) {
        syscall(SYS_ioctl, gpu.gpu, request, argument, 0L, 0L, 0L);
      };
      EXPECT_EQ(expect("libc",
                       [&](Export& one) {
                         EXPECT_EQ(ioctl(gpu.gpu, one.request(), one.words.data()), 0);
                       })
                    .first,
                confined ? nvidia::kNotSupported : 0);
      for (const uint64_t flipped : {0UL, 0xff00UL, 0xc0000000UL, 1UL << 40}) {
        EXPECT_EQ(
            expect("raw", [&](Export& one) { raw(one.request() ^ flipped, one.words.data()); })
                .second,
            confined ? 0 : 1);
        expect("libc, other bits",
               [&](Export& one) { ioctl(gpu.gpu, one.request() ^ flipped, one.words.data()); });
        expect("XFER", [&](Export& one) {
          std::array<uint64_t, 2> wrapper = {0xd9 | one.size << 32,
                                             reinterpret_cast<uintptr_t>(one.words.data())};
          raw(nvidia::EscapeRequest(0xd3, sizeof wrapper) ^ flipped, wrapper.data());
        });
      }
    });
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("gpu.dmabuf is off"), HasSubstr("IOCTL_XFER_CMD")));
  }
}

TEST_P(GpuDirect, WithDmabufOffTheProbesSaySoInSilence) {
  const StandIns hardware;
  for (const bool on : {true, false}) {
    const Log log;
    const std::string policy =
        log.Keys() + "rdma.limits.mrs = 0\ngpu.dmabuf = " + (on ? "true" : "false");
    const Outcome outcome = NativeAndConfined(policy, [&](bool confined) {
      const bool supported = on || !confined;
      std::array<uint32_t, 141> info = {1, nvidia::kDmabufCapability};
      EXPECT_EQ(GpuClient().Control(nvidia::kGpuGetInfo, info.data(), sizeof info), 0);
      EXPECT_EQ(info[2], supported ? 1 : 0);
      ibv_pd* pd = ibv_alloc_pd(OpenDevice(kStandInNic));
      EXPECT_EQ(ErrorOf(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0)), supported ? EBADF : EOPNOTSUPP);
    });
    EXPECT_THAT(outcome.Messages(), IsEmpty());
    if (IsOuter()) {
      EXPECT_THAT(log.Read(), IsEmpty());
    }
  }
}

TEST_P(GpuDirect, AnotherSandboxsClientIsRefused) {
  const StandIns hardware;
  std::optional<GpuClient> other;
  if (IsOuter()) {
    other.emplace();
    ASSERT_EQ(other->Alloc(0x40, 1, kSize), 0);
    for (const int fd : {other->control, other->gpu}) fcntl(fd, F_SETFD, FD_CLOEXEC);
    setenv("OTHER_CLIENT", std::to_string(other->client).c_str(), 1);
  }
  const Outcome outcome = NativeAndConfined("", [](bool confined) {
    GpuClient gpu;
    gpu.Memory(1, kSize);
    Export create = gpu.Request(1, kSize);
    create.head().totalObjects = 2;
    ASSERT_EQ(ioctl(gpu.gpu, create.request(), create.words.data()), 0);
    for (const int fd : {-1, create.head().fd}) {
      Export theft = gpu.Request(1, kSize);
      theft.head() = {fd,   static_cast<uint32_t>(std::stoul(getenv("OTHER_CLIENT"))), 2, 1, 1,
                      kSize};
      EXPECT_EQ(ioctl(gpu.gpu, theft.request(), theft.words.data()), 0);
      EXPECT_EQ(theft.status(), confined ? nvidia::kInvalidClient : 0);
    }
    Export huge = gpu.Request(1, kSize);
    huge.head().totalObjects = dmabuf::kMostExportedObjects + 1;
    EXPECT_EQ(ioctl(gpu.gpu, huge.request(), huge.words.data()), 0);
    EXPECT_EQ(huge.status(), confined ? nvidia::kInvalidArgument : 0);
  });
  EXPECT_THAT(outcome.err, HasSubstr("export only the program's own memory"));
  for (const int fd : {other->control, other->gpu}) close(fd);
}

TEST_P(GpuDirect, RegistrationObeysRightsAndLimitsAndIsLogged) {
  const StandIns hardware;
  const Log log;
  NativeAndConfined(
      log.Keys("all") + "rdma = {remote_access = 'read', limits.pinned_memory = '12KiB'}",
      [](bool confined) {
        GpuClient gpu;
        gpu.Memory(1, kSize);
        const int fd = gpu.ExportWhole(1, kSize);
        ibv_pd* pd = ibv_alloc_pd(OpenDevice(kStandInNic));
        const auto add = [&](int access) {
          return ibv_reg_dmabuf_mr(pd, 0, kSize, kIova, fd, access);
        };
        EXPECT_EQ(ErrorOf(add(kReadWrite)), confined ? EACCES : 0);
        ibv_mr* first = add(IBV_ACCESS_REMOTE_READ);
        ASSERT_NE(first, nullptr);
        EXPECT_EQ(ErrorOf(add(IBV_ACCESS_REMOTE_READ)), confined ? ENOMEM : 0);
        ibv_dereg_mr(first);
        EXPECT_NE(add(IBV_ACCESS_REMOTE_READ), nullptr);
      });
  std::set<std::string> seen;
  for (const Json& record : log.Read()) {
    seen.insert(record.value("command", "") + " " + record.value("rule", "allowed"));
  }
  EXPECT_THAT(seen, testing::IsSupersetOf({"EXPORT_TO_DMABUF_FD allowed", "REG_DMABUF_MR allowed",
                                           "REG_DMABUF_MR rdma.remote_access",
                                           "REG_DMABUF_MR rdma.limits.pinned_memory"}));
}

TEST_P(GpuDirect, TheBrokerKeepsNoGpuMemoryAlive) {
  const StandIns hardware;
  NativeAndConfined("", [](bool /*confined*/) {
    GpuClient gpu;
    ASSERT_EQ(gpu.Alloc(0x40, 1, kSize), 0);
    const int fd = gpu.ExportWhole(1, kSize);
    syscall(SYS_close, gpu.control);
    EXPECT_EQ(GpuBytesAllocated(), kSize);
    syscall(SYS_close, fd);
    EXPECT_EQ(GpuBytesAllocated(), 0);

    const pid_t child = fork();
    if (child == 0) {
      GpuClient doomed;
      doomed.Memory(1, kSize);
      ibv_pd* pd = ibv_alloc_pd(OpenDevice(kStandInNic));
      if (ibv_reg_dmabuf_mr(pd, 0, kSize, kIova, doomed.ExportWhole(1, kSize), 0) != nullptr) {
        raise(SIGKILL);
      }
      _exit(1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, SIGKILL);
    EXPECT_TRUE(Eventually([] { return GpuBytesAllocated() == 0; }));
  });
}

TEST_P(ExportRaces, AnExportThatAStopInterruptsIsMadeAgain) {
  const StandIns hardware;
  Confined("", [] {
    std::atomic<int>& steps = SharedCounter();
    const pid_t worker = fork();
    if (worker == 0) {
      GpuClient gpu;
      gpu.Memory(1, kSize);
      for (; steps < 400; ++steps) {
        if (close(gpu.ExportWhole(1, kSize)) != 0) _exit(1);
      }
      _exit(0);
    }
    EXPECT_GT(StopOnceInEachStep(worker, steps), 20);
  });
}

}  // namespace
}  // namespace rdmashim::test
