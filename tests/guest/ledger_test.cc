// Limits hold for the whole sandbox, and only evidence from the kernel earns a refund.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <latch>
#include <thread>

#include "base/fd_passing.h"
#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/requests.h"

namespace rdmashim::test {
namespace {

using protocol::Op;
using testing::HasSubstr;

RDMASHIM_GUEST_SUITE(Ledger);
RDMASHIM_GUEST_SUITE(LedgerRaces);

constexpr const char* kFourPds = "rdma.limits.pds = 4";

// Allocates until refused, and returns how many it got. Gives up at 100.
int TakeAll(ibv_context* context) {
  int taken = 0;
  while (taken < 100 && ibv_alloc_pd(context) != nullptr) ++taken;
  EXPECT_TRUE(taken == 100 || errno == ENOMEM);
  return taken;
}

int TakeAll(RawClient& client, int fd) {
  int taken = 0;
  while (taken < 100 && client.Sealed(fd, AllocPd().ioctl) == 0) ++taken;
  return taken;
}

TEST_P(Ledger, ALimitSpansDevicesAndProcesses) {
  const Outcome outcome = NativeAndConfined(kFourPds, [](bool confined) {
    ibv_alloc_pd(OpenDevice("rxe0"));
    ibv_alloc_pd(OpenDevice("rxe1"));
    InChild([&] { EXPECT_EQ(TakeAll(OpenDevice()), confined ? 2 : 100); });
  });
  EXPECT_THAT(outcome.Messages(), testing::ElementsAre(HasSubstr("quota rdma.limits.pds is 4")));
}

TEST_P(LedgerRaces, ThreadsGetExactlyTheLimit) {
  Confined("rdma.limits.pds = 50", [] {
    ibv_context* context = OpenDevice();
    std::atomic<int> taken = 0;
    std::latch ready(8);
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        ready.arrive_and_wait();
        taken += TakeAll(context);
      });
    }
    threads.clear();
    EXPECT_EQ(taken, 50);
  });
}

TEST_P(Ledger, QuotaComesBack) {
  Confined(kFourPds, [] {
    ibv_context* context = OpenDevice();
    ibv_pd* first = ibv_alloc_pd(context);
    EXPECT_EQ(TakeAll(context), 3);
    EXPECT_EQ(ibv_dealloc_pd(first), 0);
    EXPECT_EQ(TakeAll(context), 1) << "after a destroy";
    ibv_close_device(context);

    InChild([] { EXPECT_EQ(TakeAll(OpenDevice()), 4) << "after a close"; });
    const pid_t child = fork();
    if (child == 0) {
      if (TakeAll(OpenDevice()) != 4) _exit(1);
      std::ignore = raise(SIGKILL);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, SIGKILL) << "after an exit";

    // These fail, as the file has no context.
    const int bare = open(kNode0, O_RDWR);
    for (int i = 0; i < 10; ++i) {
      const AllocPd request;
      EXPECT_EQ(ErrorOf(ioctl(bare, RDMA_VERBS_IOCTL, &request.ioctl)), EINVAL);
    }
    close(bare);
    EXPECT_EQ(TakeAll(OpenDevice()), 4) << "after a SIGKILL and failed creates";
  });
}

TEST_P(Ledger, QuotaComesBackAfterManyFilesThatNeverHadAContext) {
  Confined("rdma.limits = {contexts = 1, pds = 4}", [] {
    for (int i = 0; i < 300; ++i) close(open(kNode0, O_RDWR));
    for (int round = 0; round < 3; ++round) {
      ibv_context* context = OpenDevice();
      EXPECT_EQ(TakeAll(context), 4);
      ibv_close_device(context);
    }
  });
}

// The failed create stays charged, as it might have led to a context on a file that was given up.
TEST_P(Ledger, ClosedContextsAreRefundedWhenNoRecountIsPossible) {
  Confined("rdma.limits.contexts = 2", [] {
    for (int i = 0; i < 300; ++i) close(open(kNode0, O_RDWR));
    for (int round = 0; round < 4; ++round) {
      ibv_context* context = OpenDevice();
      ASSERT_NE(context, nullptr) << round;
      if (round == 0) {
        Invoked<ib_uverbs_get_context, ib_uverbs_get_context_resp, IB_USER_VERBS_CMD_GET_CONTEXT>
            again;
        EXPECT_EQ(ErrorOf(ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, &again.ioctl)), EINVAL);
      }
      ibv_close_device(context);
    }
  });
}

TEST_P(Ledger, QuotaComesBackWhileAClosedContextLingers) {
  Confined("rdma.limits = {pds = 4, pinned_memory = '4KiB'}", [] {
    ibv_context* lingering = OpenDevice();
    ibv_alloc_pd(lingering);
    ibv_create_cq(lingering, 1, nullptr, nullptr, 0);  // its mapping holds the file
    ibv_close_device(lingering);
    for (int round = 0; round < 2; ++round) {
      InChild([] {
        ibv_context* context = OpenDevice();
        alignas(8) std::array<char, 8> buffer{};
        EXPECT_EQ(ErrorOf(ibv_reg_mr(ibv_alloc_pd(context), buffer.data(), buffer.size(), 0)), 0);
        EXPECT_EQ(TakeAll(context), 2);
      });
    }
  });
}

TEST_P(Ledger, ADuplicatedFdIsCountedOnce) {
  Confined(kFourPds, [] {
    ibv_context* context = OpenDevice();
    ibv_alloc_pd(context);
    ibv_alloc_pd(context);
    const int bare = open(kNode0, O_RDWR);
    const AllocPd failing;  // so that only a recount finds the truth
    EXPECT_NE(ioctl(bare, RDMA_VERBS_IOCTL, &failing.ioctl), 0);
    context->cmd_fd = dup(context->cmd_fd);
    EXPECT_EQ(TakeAll(context), 2);
  });
}

TEST_P(Ledger, AFalseCloseBuysNothing) {
  Confined(kFourPds, [] {
    RawClient client;
    client.MapSlot(0);
    const int first = client.OpenContext(kNode0);
    EXPECT_EQ(TakeAll(client, first), 4);
    EXPECT_EQ(client.Call(Op::kClose, first), 0);
    const int second = client.OpenContext(kNode0);
    EXPECT_EQ(TakeAll(client, second) + TakeAll(client, first), 0);
    // A true one does.
    syscall(SYS_close, first);
    EXPECT_EQ(TakeAll(client, second), 4);
  });
}

TEST_P(Ledger, AFileClosedFalselyBeforeItHasAContextIsStillCounted) {
  for (const int decoys : {0, 300}) {
    Confined(kFourPds, [&] {
      RawClient client;
      client.MapSlot(0);
      const int fd = client.Open(kNode0);
      EXPECT_EQ(client.Call(Op::kClose, fd), 0);
      // More than the ledger will hold on to.
      for (int i = 0; i < decoys; ++i) client.Call(Op::kClose, client.Open(kNode0));
      EXPECT_EQ(client.Sealed(fd, GetContext().ioctl), 0);
      EXPECT_EQ(TakeAll(client, fd), 4);
    });
  }
}

TEST_P(Ledger, AFalseDoneOrFailedDestroyBuysNothing) {
  Confined(kFourPds, [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    EXPECT_EQ(TakeAll(client, fd), 4);
    client.Call(Op::kDone, -1);
    EXPECT_EQ(client.InBroker(fd, Destroy(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, 77).ioctl),
              -ENOENT);
    EXPECT_EQ(TakeAll(client, fd), 0);
  });
}

TEST_P(LedgerRaces, SwappingTheFdAfterTheVerdictBuysNothing) {
  Confined("rdma.limits.pds = 20", [] {
    RawClient client;
    client.MapSlot(0);
    const int set_in_file = client.OpenContext(kNode0);
    const std::array<int, 2> files = {dup(set_in_file), client.OpenContext(kNode1)};
    std::atomic<bool> stop = false;
    const std::jthread swapper([&] {
      for (size_t i = 0; !stop; ++i) syscall(SYS_dup3, files[i % 2], set_in_file, 0);
    });
    EXPECT_EQ(TakeAll(client, set_in_file), 20);
    stop = true;
  });
}

TEST_P(Ledger, AFileFromOutsideTheSandboxIsNotAdopted) {
  // Destroying its objects would otherwise refund what was never charged.
  for (const bool hidden : {false, true}) {
    Inside({.mode = Mode::kNative, .policy = hidden ? "rdma.devices = []" : ""}, [&] {
      constexpr int kSocket = 100;
      char byte = 0;
      if (getenv("AFTER_EXEC") == nullptr) {
        std::array<int, 2> pair{};
        socketpair(AF_UNIX, SOCK_DGRAM, 0, pair.data());
        const int fd = OpenDevice()->cmd_fd;
        fcntl(fd, F_SETSIG, 1);
        SendWithFd(pair[0], &byte, 1, fd);
        dup2(pair[1], kSocket);
        setenv("LD_PRELOAD", Built("librdmashim.so").c_str(), 1);
        ExecSelf("AFTER_EXEC");
      }
      UniqueFd foreign;
      ASSERT_TRUE(ReceiveWithFd(kSocket, &byte, 1, foreign));
      const AllocPd request;
      EXPECT_EQ(ErrorOf(ioctl(foreign.get(), RDMA_VERBS_IOCTL, &request.ioctl)),
                hidden ? ENOTTY : EACCES);
    });
  }
}

}  // namespace
}  // namespace rdmashim::test
