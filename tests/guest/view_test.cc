// What stock programs see with one of the two devices granted.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <filesystem>

#include "base/files.h"
#include "control/launch.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

RDMASHIM_GUEST_SUITE(View);
RDMASHIM_ROOT_SUITE(RootView);

const std::string kPort = "/sys/class/infiniband/rxe0/ports/1/";  // NOLINT(*-static-init*)

void ExpectOnly(User user, const std::string& command, const char* shown, const char* hidden) {
  SCOPED_TRACE(command);
  Launch launch = {.argv = {"bash", "-c", command}, .mode = Mode::kNative, .user = user};
  EXPECT_THAT(Execute(launch).out, AllOf(HasSubstr(shown), HasSubstr(hidden)));
  launch.mode = Mode::kPreload;
  launch.policy = kOnlyRxe0;
  const Outcome confined = Execute(launch);
  EXPECT_EQ(confined.status, 0) << confined;
  EXPECT_THAT(confined.out, AllOf(HasSubstr(shown), Not(HasSubstr(hidden))));
  EXPECT_THAT(confined.Messages(), IsEmpty());
  EXPECT_THAT(confined.err, Not(HasSubstr(hidden)));
}

TEST_P(View, FileToolsShowOneDevice) {
  for (const char* command :
       {"ls -l /sys/class/infiniband", "find /sys/devices/virtual /sys/class -name 'rxe*'",
        "echo /sys/class/infiniband/*", "cat /sys/class/infiniband_{verbs,mad}/u*/ibdev",
        "cd /sys/class && ls infiniband/", "ln -s /sys/class/infiniband x && ls -d x/rxe{0,1}; :",
        "python3 -Sc 'import os; print(list(os.scandir(\"/sys/class/infiniband\")))'"}) {
    ExpectOnly(GetParam(), std::string("{ ") + command + "; } 2>/dev/null", "rxe0", "rxe1");
  }
  ExpectOnly(GetParam(), "ls -l /dev/infiniband /dev/char /sys/dev/char", "uverbs0", "uverbs1");
  ExpectOnly(GetParam(), "ls -l /dev/infiniband /dev/char", "rdma_cm", "umad");
}

TEST_P(RootView, RdmaToolsShowOneDevice) {
  for (const char* command : {"ibv_devices", "ibv_devinfo -v", "ibstat", "rdma link", "rdma -d dev",
                              "rdma resource", "rdma statistic", "ucx_info -d"}) {
    ExpectOnly(GetParam(), command, "rxe0", "rxe1");
  }
  ExpectOnly(GetParam(), Built("rdmashim") + " topo", "rxe0", "rxe1");
}

TEST_P(View, PerftestConnectsByRdmaCm) {
  const uint16_t port = FreshPort();
  const Words words = {"ib_write_bw", "-R", "-d", "rxe1", "-n", "20", "-p", std::to_string(port)};
  const Launch server = {.argv = words, .user = GetParam(), .policy = "rdma.devices = 'rxe1'"};
  Launch client = server;
  client.argv.emplace_back(kAddress1);
  const long before = ReceivedPackets();
  const Pair pair = RunPair(server, client, port);
  EXPECT_EQ(pair.client.status + pair.server.status, 0) << pair.client << pair.server;
  EXPECT_THAT(pair.client.Messages(), IsEmpty());
  EXPECT_GT(ReceivedPackets(), before + 20);
}

TEST_P(RootView, TheRestOfSysReadsAsItDid) {
  const Words words = {
      "sh", "-c",
      "find /sys/class /sys/bus /sys/devices/system/cpu /sys/kernel/mm /sys/fs/cgroup "
      "-maxdepth 3 -printf '%p %y %Y %l\\n' | grep -v infiniband; cat /sys/class/net/*/mtu"};
  const std::string native = Execute({.argv = words, .mode = Mode::kNative}).out;
  EXPECT_THAT(native, HasSubstr("/sys/class/net/rd1"));
  EXPECT_EQ(Execute({.argv = words, .policy = kOnlyRxe0}).out, native);
}

TEST_P(View, NodesAreTheRealOnesOrAbsentAtOnce) {
  NativeAndConfined(kOnlyRxe0, [](bool confined) {
    struct stat status {};
    for (const char* path : {kNode0, "/dev/char/231:192"}) {
      ASSERT_EQ(stat(path, &status), 0);
      EXPECT_TRUE(S_ISCHR(status.st_mode) && status.st_rdev == makedev(231, 192));
      EXPECT_EQ(access(path, R_OK | W_OK), 0);
    }
    for (const char* path : {kNode1, "/dev/char/231:193"}) {
      EXPECT_EQ(ErrorOf(lstat(path, &status)), confined ? ENOENT : 0) << path;
      EXPECT_EQ(ErrorOf(open(path, O_RDWR)), confined ? ENOENT : 0) << path;
    }
  });
}

TEST_P(RootView, ARefusedOpenDoesNotWaitForUdev) {
  const HostChange closed(std::string("chmod 600 ") + kNode0, std::string("chmod 666 ") + kNode0);
  NativeAndConfined("", [](bool confined) {
    ASSERT_EQ(setresuid(kNobody, kNobody, kNobody), 0);
    ibv_device** devices = ibv_get_device_list(nullptr);
    const auto start = std::chrono::steady_clock::now();
    EXPECT_EQ(ibv_open_device(devices[0]), nullptr);
    EXPECT_EQ(std::chrono::steady_clock::now() - start < std::chrono::seconds(4), confined);
  });
}

TEST_P(RootView, StateIsLive) {
  Confined(kOnlyRxe0, [] {
    const UniqueFd counter(open((kPort + "hw_counters/sent_pkts").c_str(), O_RDONLY));
    const auto sent = [&] {
      usleep(50'000);  // the kernel caches the counters
      std::array<char, 32> text{};
      EXPECT_GT(pread(counter.get(), text.data(), text.size(), 0), 0);
      return std::stol(text.data());
    };
    const long before = sent();
    Loopback().RoundTrip("x");
    EXPECT_GT(sent(), before);

    Shell("ip address add 192.0.2.77/24 dev rd0; ip link add late type dummy");
    EXPECT_TRUE(Eventually([] { return ReadAttribute(kPort + "gids/2").ends_with("c000:024d"); }));
    EXPECT_EQ(ReadAttribute("/sys/class/net/late/type"), "1");
    Shell("ip address del 192.0.2.77/24 dev rd0; ip link del late");
  });
}

TEST_P(RootView, DevicesThatComeGoOrChangeTheirNamesLaterKeepTheirGrant) {
  const HostChange links("ip link add rd2 type dummy",
                         "rdma link del other; ip link del rd2; rdma dev set ours name rxe0");
  const Scratch signals;
  const std::string script =
      "cd " + signals.path() + "; echo ready; until [ -e go ]; do sleep 0.1; done; " +
      "ls /sys/class/infiniband /sys/class/infiniband_verbs; ibv_devices; rdma dev; " +
      "cat /sys/class/infiniband/other/node_type";
  Child restricted({.argv = {"sh", "-c", script}, .policy = kOnlyRxe0});
  Child unrestricted({.argv = {"sh", "-c", script}});
  ASSERT_TRUE(Eventually(
      [&] { return !restricted.OutputSoFar().empty() && !unrestricted.OutputSoFar().empty(); }));
  Shell("rdma link add other type rxe netdev rd2; rdma dev set rxe0 name ours; touch " +
        signals.path() + "/go");
  EXPECT_THAT(unrestricted.Wait().out,
              AllOf(HasSubstr("other"), HasSubstr("uverbs2"), HasSubstr("1: CA")));
  EXPECT_THAT(restricted.Wait().out,
              AllOf(HasSubstr("infiniband:\nours\n"), Not(HasSubstr("other")),
                    Not(HasSubstr("uverbs2")), Not(HasSubstr("1: CA"))));
}

TEST_P(View, AGidThatIsNotListedReadsAsAnEmptySlot) {
  NativeAndConfined("rdma.sources = 'fe80::/10'", [](bool confined) {
    const auto read_slot = [](const std::string& name) {
      const UniqueFd folder(open((kPort + ParentOf(name)).c_str(), O_RDONLY));
      const UniqueFd file(openat(folder.get(), BaseName(name).c_str(), O_RDONLY));
      std::array<char, 64> text{};
      const int error = ErrorOf(read(file.get(), text.data(), text.size()));
      return std::pair(std::string(text.data()), error);
    };
    for (const std::string table : {"gids/", "gid_attrs/types/", "gid_attrs/ndevs/"}) {
      EXPECT_EQ(read_slot(table + "1") == read_slot(table + "100"), confined) << table;
      EXPECT_NE(read_slot(table + "0"), read_slot(table + "100")) << table;
    }
    EXPECT_EQ(read_slot("gid_attrs/types/100").second, EINVAL);
    EXPECT_EQ(ReadFile(kPort + "gids/1").starts_with("0000:0000:0000:0000:0000:0000"), confined);
  });
}

TEST_P(RootView, NotEvenRootWritesToADevicesFolder) {
  NativeAndConfined("", [](bool confined) {
    const auto raw_open = [](const std::string& path) {
      return ErrorOf(syscall(SYS_openat, AT_FDCWD, path.c_str(), O_WRONLY));
    };
    EXPECT_EQ(raw_open("/sys/class/infiniband/rxe0/node_desc"), confined ? EACCES : 0);
    EXPECT_EQ(raw_open(kPort + "hw_counters/lifespan"), confined ? EACCES : 0);
    EXPECT_EQ(ErrorOf(open((kPort + "hw_counters/lifespan").c_str(), O_WRONLY)),
              confined ? EACCES : 0);
    EXPECT_EQ(raw_open("/sys/class/net/rd0/mtu"), 0);
    EXPECT_EQ(raw_open("/sys/fs/cgroup/cgroup.procs"), 0);
  });
}

TEST_P(View, TheRulesCannotBeAlteredForOthers) {
  Confined(kOnlyRxe0, [] {
    const UniqueFd rules = control::FetchView();
    ASSERT_TRUE(rules);
    EXPECT_EQ(ErrorOf(pwrite(rules.get(), "", 1, 0)), EPERM);
    EXPECT_EQ(ErrorOf(ftruncate(rules.get(), 0)), EPERM);
    EXPECT_EQ(mmap(nullptr, 1, PROT_WRITE, MAP_SHARED, rules.get(), 0), MAP_FAILED);
  });
}

TEST_P(RootView, AKilledSandboxLeavesNoFileOrMount) {
  const auto traces = [] {
    return Shell(
        "find /run /dev/shm /tmp /var/tmp -xdev -maxdepth 1 ! -name 'rdmashim-test-*'; cat "
        "/proc/mounts");
  };
  ASSERT_TRUE(Eventually([] { return FindBroker("") == 0; }));
  const std::string before = traces();
  Child child({.argv = {"sh", "-c", "ls /sys/class/infiniband; ls -A; exec sleep 60"},
               .policy = kOnlyRxe0});
  ASSERT_TRUE(Eventually([&] { return child.OutputSoFar() == "rxe0\npolicy.toml\n"; }));
  const pid_t broker = FindBroker(child.policy_path());
  ASSERT_NE(broker, 0);
  kill(broker, SIGKILL);
  kill(child.pid(), SIGKILL);
  child.Wait();
  EXPECT_TRUE(Eventually([&] { return traces() == before; })) << traces();
}

TEST_P(View, AuditModeHidesNothing) {
  Confined(std::string("mode = 'audit'\n") + kOnlyRxe0, [] {
    EXPECT_THAT(ListFolder("/sys/class/infiniband"), ElementsAre("rxe0", "rxe1"));
    EXPECT_THAT(DeviceNames(), ElementsAre("rxe0", "rxe1"));
  });
}

}  // namespace
}  // namespace rdmashim::test
