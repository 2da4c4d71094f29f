// Each rule, enforced by the broker with the shim's own check on and off.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/requests.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

RDMASHIM_GUEST_SUITE(Policy);

constexpr std::array<const char*, 2> kEarlyCheck = {"RDMASHIM_EARLY_CHECK=1",
                                                    "RDMASHIM_EARLY_CHECK=0"};

TEST_P(Policy, ADeviceThatIsNotGrantedDoesNotExist) {
  const Outcome outcome = NativeAndConfined("rdma.devices = ['rxe1']", [](bool confined) {
    EXPECT_THAT(DeviceNames(), SizeIs(confined ? 1 : 2));
    struct stat status {};
    EXPECT_EQ(ErrorOf(stat(kNode0, &status)), confined ? ENOENT : 0);
    EXPECT_EQ(ErrorOf(open(kNode0, O_RDWR)), confined ? ENOENT : 0);
    EXPECT_NE(ibv_alloc_pd(OpenDevice("rxe1")), nullptr);
  });
  // Listing and stat say nothing; only the open does.
  EXPECT_THAT(outcome.Messages(),
              ElementsAre(HasSubstr("refused open(path=/dev/infiniband/uverbs0)")));

  Confined("rdma.devices = []", [] {
    EXPECT_THAT(DeviceNames(), IsEmpty());
    EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), ENOENT);
  });
}

TEST_P(Policy, TheDeviceOptionNarrowsThePolicy) {
  const auto list = [](const std::string& policy, const std::string& device) {
    return Execute({.argv = {Built("rdmashim"), "run", "--device", device, "--", "ibv_devices"},
                    .mode = Mode::kNative,
                    .user = GetParam(),
                    .policy = policy});
  };
  EXPECT_THAT(list("", "rxe1").out, AllOf(HasSubstr("rxe1"), Not(HasSubstr("rxe0"))));
  EXPECT_THAT(list("rdma.devices = ['rxe0']", "rxe*").out,
              AllOf(HasSubstr("rxe0"), Not(HasSubstr("rxe1"))));
  EXPECT_THAT(list("", "").out, Not(HasSubstr("rxe"))) << "as from an unset variable";
  const Outcome mistyped = list("", "rex0");
  EXPECT_THAT(mistyped.out, Not(HasSubstr("rxe")));
  EXPECT_THAT(mistyped.Messages(),
              ElementsAre(HasSubstr("matches \"rex0\"; this host has rxe0, rxe1")));
}

TEST_P(Policy, ThePolicyOptionOverridesTheVariable) {
  const Scratch folder;
  const std::string file = folder.Write("given.toml", "rdma.devices = ['rxe0']");
  const Outcome outcome =
      Execute({.argv = {Built("rdmashim"), "run", "--policy", file, "ibv_devices"},
               .mode = Mode::kNative,
               .user = GetParam(),
               .policy = "rdma.devices = ['rxe1']"});
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("rxe0"), Not(HasSubstr("rxe1"))));
}

TEST_P(Policy, RemoteAccessHoldsOnEveryRoad) {
  for (const char* early_check : kEarlyCheck) {
    const Outcome outcome = NativeAndConfined(
        "rdma.remote_access = ['read']",
        [](bool confined) {
          const int refused = confined ? EACCES : 0;
          constexpr int kLocal = IBV_ACCESS_LOCAL_WRITE;
          Loopback pair;
          const auto reg = [&](int access) {
            return ibv_reg_mr(pair.pd, &pair.inbox, 8, kLocal | access);
          };
          EXPECT_EQ(ErrorOf(reg(IBV_ACCESS_REMOTE_READ)), 0);
          EXPECT_EQ(ErrorOf(reg(IBV_ACCESS_REMOTE_WRITE)), refused);
          EXPECT_EQ(ErrorOf(reg(IBV_ACCESS_REMOTE_ATOMIC)), refused);
          EXPECT_EQ(ErrorOf(reg(IBV_ACCESS_MW_BIND)), refused);
          // By hand, as this libibverbs has no rereg_mr for rxe.
          Invoked<ib_uverbs_rereg_mr, ib_uverbs_rereg_mr_resp, IB_USER_VERBS_CMD_REREG_MR> rereg;
          rereg.command.mr_handle = reg(0)->handle;
          rereg.command.flags = IBV_REREG_MR_CHANGE_ACCESS;
          rereg.command.access_flags = kLocal | IBV_ACCESS_REMOTE_WRITE;
          // Nor has the older kernel's driver.
          const bool absent = ReadFile("/proc/sys/kernel/osrelease").starts_with("6.1.");
          EXPECT_EQ(ErrorOf(ioctl(pair.context->cmd_fd, RDMA_VERBS_IOCTL, &rereg.ioctl)),
                    absent && !confined ? EOPNOTSUPP : refused);
          EXPECT_EQ(ErrorOf(ibv_alloc_mw(pair.pd, IBV_MW_TYPE_2)), confined ? EOPNOTSUPP : 0);
          EXPECT_EQ(MoveToInit(CreateQp(pair.pd, pair.cq), IBV_ACCESS_REMOTE_READ), 0);
          EXPECT_EQ(MoveToInit(CreateQp(pair.pd, pair.cq), IBV_ACCESS_REMOTE_WRITE), refused);
        },
        {.env = {early_check}});
    EXPECT_THAT(outcome.Messages(), AllOf(SizeIs(6), Each(HasSubstr("rdma.remote_access"))));
  }
}

TEST_P(Policy, AStockProgramIsRefusedWithOneLine) {
  const auto run = [](const std::string& test, const std::string& rights) {
    const uint16_t port = FreshPort();
    const Words words = {test, "-d", "rxe0", "-x", "1",
                         "-F", "-n", "10",   "-p", std::to_string(port)};
    const Launch client = {.argv = Join(words, {kAddress0}),
                           .user = GetParam(),
                           .policy = "rdma.remote_access = " + rights};
    return RunPair({.argv = words, .mode = Mode::kNative}, client, port).client;
  };
  EXPECT_EQ(run("ib_write_bw", "['write']").status, 0);
  const Outcome refused = run("ib_write_bw", "['read']");
  EXPECT_NE(refused.status, 0);
  EXPECT_THAT(refused.Messages(), ElementsAre(AllOf(HasSubstr("refused reg_mr("),
                                                    HasSubstr("does not have \"write\""))));
}

// The kernel proposes every remote right for a connection, whether or not the program wants any.
TEST_P(Policy, RdmaCmConnectsWithoutRemoteAccess) {
  const uint16_t port = FreshPort();
  const Words words = {"ucmatose", "-p", std::to_string(port)};
  const Launch base = {.user = GetParam(), .policy = "rdma.remote_access = []"};
  Launch server = base;
  Launch client = base;
  server.argv = Join(words, {"-b", kAddress0});
  client.argv = Join(words, {"-s", kAddress0});
  const Pair pair = RunPair(server, client, port);
  EXPECT_EQ(pair.client.status, 0) << pair.client;
  EXPECT_EQ(pair.server.status, 0) << pair.server;
}

}  // namespace
}  // namespace rdmashim::test
