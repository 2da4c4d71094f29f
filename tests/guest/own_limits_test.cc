// What a process has given up, or has been limited to, holds for what the broker does for it too.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <fstream>

#include "base/files.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/requests.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

RDMASHIM_GUEST_SUITE(OwnLimits);
RDMASHIM_ROOT_SUITE(RootOwnLimits);

constexpr uint64_t kReadAndWrite = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE;

void RestrictSelfTo(const std::vector<const char*>& paths, uint64_t handled = kReadAndWrite) {
  const UniqueFd ruleset(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0));
  for (const char* path : paths) {
    const UniqueFd file(open(path, O_PATH));
    const landlock_path_beneath_attr rule = {kReadAndWrite, file.get()};
    ASSERT_EQ(syscall(SYS_landlock_add_rule, ruleset.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0),
              0);
  }
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  ASSERT_EQ(syscall(SYS_landlock_restrict_self, ruleset.get(), 0), 0);
}

TEST_P(OwnLimits, ALandlockRulesetHoldsForTheProcessAndItsChildrenAlone) {
  NativeAndConfined("", [](bool confined) {
    InChild([&] {
      RestrictSelfTo({kNode0, kNode1});
      EXPECT_EQ(ErrorOf(open(kNode1, O_RDWR)), 0);
      EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), EACCES);
      InChild([&] {
        RestrictSelfTo({kNode0, kCmNode});
        // The label cannot be taken off.
        const rlimit lower = {5, 5};
        EXPECT_EQ(ErrorOf(setrlimit(RLIMIT_LOCKS, &lower)), confined ? EPERM : 0);
        EXPECT_EQ(ErrorOf(syscall(SYS_setrlimit, RLIMIT_LOCKS, &lower)), confined ? EPERM : 0);
        InChild([] {
          EXPECT_EQ(ErrorOf(open(kNode0, O_RDWR)), 0);
          EXPECT_EQ(ErrorOf(open(kNode1, O_RDWR)), EACCES);
          EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), EACCES);
        });
      });
    });
    const rlimit own = {7, 7};
    EXPECT_EQ(ErrorOf(setrlimit(RLIMIT_LOCKS, &own)), 0);
    EXPECT_EQ(ErrorOf(open(kCmNode, O_RDWR)), 0);
    RestrictSelfTo({}, LANDLOCK_ACCESS_FS_MAKE_FIFO);
    EXPECT_EQ(Loopback().RoundTrip("unaffected"), "unaffected");
    constexpr uint64_t kIoctlDev = 1 << 15;
    RestrictSelfTo({}, kIoctlDev);
    GetContext command;
    EXPECT_EQ(ErrorOf(ioctl(open(kNode0, O_RDWR), RDMA_VERBS_IOCTL, &command.ioctl)),
              confined ? EBADF : EACCES);
  });
}

TEST_P(RootOwnLimits, ARulesetHoldsForLateFilesAndWhereTheBrokerCannotSeeIt) {
  const HostChange yama("sysctl -q kernel.yama.ptrace_scope=2",
                        "sysctl -q kernel.yama.ptrace_scope=0; rm /late");
  const auto drop_capabilities = [] {
    for (const int capability : {CAP_SYS_PTRACE, CAP_SYS_RESOURCE})
      prctl(PR_CAPBSET_DROP, capability);
  };
  const Outcome outcome =
      NativeAndConfined("",
                        [](bool confined) {
                          unlink("/late");
                          std::ofstream("/late") << "secret";
                          EXPECT_EQ(ReadFile("/late"), "secret");
                          InChild([] {
                            ASSERT_EQ(setgid(kNobody) | setuid(kNobody), 0);
                            RestrictSelfTo({});
                            EXPECT_EQ(ErrorOf(open(kNode0, O_RDWR)), EACCES);
                          });
                          EXPECT_EQ(ErrorOf(open(kNode0, O_RDWR)), 0)
                              << "another user's process was labelled by itself";
                          RestrictSelfTo({kNode0});
                          EXPECT_EQ(ErrorOf(open("/late", O_RDONLY)), EACCES);
                          EXPECT_EQ(ErrorOf(open(kNode0, O_RDWR)), confined ? EACCES : 0);
                        },
                        {.before_exec = drop_capabilities});
  EXPECT_THAT(outcome.err, HasSubstr("open the device before landlock_restrict_self"));
}

TEST_P(RootOwnLimits, AChrootWithoutTheNodesHasNone) {
  for (const bool can_trace : {true, false}) {
    const auto launch = [can_trace] {
      std::ignore = can_trace || prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE);
    };
    Inside({.policy = "", .before_exec = launch}, [] {
      struct stat node {};
      stat(kNode0, &node);
      RawClient client;
      const auto open_node = [&] {
        return client.Call(protocol::Op::kOpenNode, O_RDWR, node.st_rdev);
      };
      prctl(PR_SET_DUMPABLE, 0);
      EXPECT_GE(open_node(), 0);
      ASSERT_EQ(chroot("."), 0);
      EXPECT_EQ(open_node(), -ENOENT);
    });
  }
}

TEST_P(OwnLimits, AProcessInANetworkOfItsOwnCannotReachTheSandboxs) {
  NativeAndConfined("", [](bool /*confined*/) {
    const auto bind = [] {
      rdma_cm_id* id = nullptr;
      return rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP) == 0 &&
             rdma_bind_addr(id, SocketAddress(kAddress0, 0).get()) == 0;
    };
    EXPECT_TRUE(bind());
    ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWNET), 0);
    EXPECT_FALSE(bind());
  });
}

// A file mounted over the module's taint stands in for NVIDIA's RDMA core.
TEST_P(OwnLimits, UnderAnOutOfTreeCoreSuchAProcessSetsNoRocePath) {
  for (const bool out_of_tree : {false, true}) {
    std::optional<HostChange> taint;
    if (out_of_tree)
      taint.emplace("echo OE >/run/taint; mount --bind /run/taint /sys/module/ib_core/taint",
                    "umount /sys/module/ib_core/taint");
    Confined("", [&] {
      ibv_pd* pd = ibv_alloc_pd(OpenDevice());
      ibv_ah_attr path = PathTo(kAddress0);
      EXPECT_EQ(ErrorOf(ibv_create_ah(pd, &path)), 0);
      ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWNET), 0);
      EXPECT_EQ(ErrorOf(ibv_create_ah(pd, &path)), out_of_tree ? ENODEV : 0);
    });
  }
}

int CountAddressHandles() {
  ibv_pd* pd = ibv_alloc_pd(OpenDevice());
  ibv_ah_attr path = PathTo(kAddress0);
  int count = 0;
  while (count < 50 && ibv_create_ah(pd, &path) != nullptr) ++count;
  return count;
}

TEST_P(RootOwnLimits, AnRdmaCgroupBoundsAddressHandles) {
  if (getenv("IN_CONTAINER") != nullptr) {
    std::cout << "made " << CountAddressHandles() << "\n" << std::flush;
    return;
  }
  // The limit is on the parent.
  const HostChange cgroup(
      "cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control; mkdir -p job/step;"
      "echo rxe0 hca_object=10 >job/rdma.max",
      "rmdir /sys/fs/cgroup/job/step /sys/fs/cgroup/job");
  NativeAndConfined("", [](bool /*confined*/) {
    InChild([] { EXPECT_EQ(CountAddressHandles(), 50); });
    std::ofstream("/sys/fs/cgroup/job/step/cgroup.procs") << 0;
    EXPECT_EQ(CountAddressHandles(), 9);
  });

  Bundle bundle("runc", {kNode0}, "IN_CONTAINER=1 /dev/tests --gtest_filter=*.AnRdmaCgroup*");
  bundle.Mount(Built("guest_tests"), "/dev/tests");
  bundle.spec["linux"]["resources"]["rdma"]["rxe0"] = {{"hcaHandles", 4}, {"hcaObjects", 10}};
  EXPECT_THAT(bundle.Run().out, HasSubstr("made 9\n"));
}

TEST_P(RootOwnLimits, ARealTimeProgramThatSpinsDoesNotStarveItsBroker) {
  const auto pinned = [] {
    const sched_param priority = {10};
    sched_setscheduler(0, SCHED_FIFO, &priority);
  };
  Inside({.policy = "", .before_exec = pinned}, [] {
    sched_param priority{};
    sched_getparam(OwnBroker(), &priority);
    EXPECT_EQ(priority.sched_priority, 11);
    // Above the broker now. A post that did not wait for its doorbell would not have been rung.
    priority.sched_priority = 20;
    sched_setparam(0, &priority);
    Loopback pair;
    EXPECT_EQ(pair.RoundTrip("first"), "first");
    const long before = StatusField("voluntary_ctxt_switches");
    pair.PostReceive();
    EXPECT_EQ(pair.PostSend("second"), 0);
    EXPECT_GT(StatusField("voluntary_ctxt_switches"), before);
  });
}

RDMASHIM_ROOT_SUITE(PinnedRaces);

TEST_P(PinnedRaces, TheBrokerLeavesTheProgramsCore) {
  const auto pin = [] {
    cpu_set_t first{};
    CPU_SET(0, &first);
    sched_setaffinity(0, sizeof first, &first);
  };
  Inside({.policy = "", .before_exec = pin}, [] {
    for (const auto& [process, cores] : {std::pair(0, 1), {OwnBroker(), 2}}) {
      cpu_set_t allowed{};
      sched_getaffinity(process, sizeof allowed, &allowed);
      EXPECT_GE(CPU_COUNT(&allowed), cores);
      EXPECT_EQ(CPU_ISSET(1, &allowed), process != 0);
    }
  });
}

TEST_P(RootOwnLimits, ALimitThatIsTooLowIsNamed) {
  int stopped = 0;
  for (const auto& [limit, name] : {std::pair("--nproc=2", "ulimit -u"),
                                    {"--nproc=3", "ulimit -u"},
                                    {"--nproc=4", "ulimit -u"},
                                    {"--nproc=5", "ulimit -u"},
                                    {"--fsize=1024000", "ulimit -f"},
                                    {"--nofile=5", "ulimit -n"},
                                    {"--nofile=20", "ulimit -"},
                                    {"--as=12000000", "ulimit -v"}}) {
    // A user of its own each time, whose earlier brokers cannot count.
    static int user = 6100;
    const Outcome outcome =
        Execute({.argv = {"setpriv", "--reuid=" + std::to_string(++user), "prlimit", limit,
                          Built("rdmashim"), "run", "ibv_devinfo", "-d", "rxe0"},
                 .mode = Mode::kNative});
    if (outcome.status == 0) continue;
    ++stopped;
    EXPECT_THAT(outcome.Messages(), testing::Contains(HasSubstr(name))) << limit << outcome;
  }
  EXPECT_GE(stopped, 6);
}

}  // namespace
}  // namespace rdmashim::test
