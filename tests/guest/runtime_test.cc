// rdmashim-runtime around the real runc and crun.
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>

#include "base/files.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class Container : public testing::TestWithParam<const char*> {
 protected:
  void TearDown() override {
    EXPECT_TRUE(Eventually([] { return Traces().empty(); })) << Traces();
  }
};
INSTANTIATE_TEST_SUITE_P(, Container, testing::Values("runc", "crun"),
                         [](const auto& info) { return info.param; });

// For what does not depend on the runtime.
using CrunContainer = Container;
INSTANTIATE_TEST_SUITE_P(, CrunContainer, testing::Values("crun"),
                         [](const auto& info) { return info.param; });
using GpuContainer = Container;
INSTANTIATE_TEST_SUITE_P(, GpuContainer, testing::Values("runc"),
                         [](const auto& info) { return info.param; });

TEST_P(Container, PerftestRunsBetweenTwoWithTheirOwnPolicies) {
  const SiteFile open("policies/open.toml", "rdma.peers = '192.0.2.1'");
  // Each container is an owner by itself.
  const SiteFile own("policies/own.toml", "rdma.peers = 'self'");
  const SiteFile tight("policies/tight.toml", "rdma.peers = '203.0.113.0/24'");
  for (const std::string policy : {"open", "own", "tight"}) {
    const uint16_t port = FreshPort();
    const std::string command = "exec ib_write_bw -x 1 -F -n 20 -p " + std::to_string(port);
    Bundle server(GetParam(), {kNode0}, command);
    Bundle client(GetParam(), {kNode0}, command + " 127.0.0.1");
    const SiteFile wide("policies/wide.toml", "rdma.peers = ['192.0.2.0/24', '198.51.100.0/24']");
    server.spec["annotations"]["rdmashim.policy"] = "wide";
    client.spec["annotations"]["rdmashim.policy"] = policy;
    client.spec["process"]["user"] = {{"uid", kNobody}, {"gid", kNobody}};
    const long before = ReceivedPackets();
    const Pair pair = RunPair(server.Running(), client.Running(), port);
    EXPECT_EQ(pair.client.status == 0, policy == "open") << pair.client << pair.server;
    EXPECT_EQ(ReceivedPackets() > before + 20, policy == "open");
    EXPECT_EQ(pair.client.Messages().empty(), policy == "open");
  }
}

TEST_P(CrunContainer, ABrokerThatBeganWithoutStdinIsNotTakenForDead) {
  Bundle bundle(GetParam(), {kNode0}, "true");
  Launch create = bundle.Command({"create", "-b", bundle.folder.path(), bundle.id});
  create.argv = Join({"sh", "-c", R"(exec "$@" <&-)", "sh"}, create.argv);
  ASSERT_EQ(Execute(create).status, 0);
  const Json status = Json::parse(Rdmashim({"status", "--json"}).out);
  EXPECT_EQ(status["sandboxes"].size(), 1);
  EXPECT_THAT(status["dead_sandboxes"], IsEmpty());
  EXPECT_EQ(Execute(bundle.Command({"delete", "--force", bundle.id})).status, 0);
}

// Prints what each direct route gives.
constexpr const char* kRoutes = R"(exec python3 -S - <<'END'
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
def raw(name, number, *args):
    result = libc.syscall(number, *[ctypes.c_long(a) if isinstance(a, int) else a for a in args])
    print(name, errno.errorcode[ctypes.get_errno()] if result < 0 else "works")
fd = os.open("/dev/infiniband/uverbs1", os.O_RDWR)
raw("node", 2, b"/dev/infiniband/uverbs1", 2)
raw("proc", 2, b"/proc/self/fd/%d" % fd, 2)
raw("ioctl-only", 2, b"/proc/self/fd/%d" % fd, 3)
os.mknod("/dev/made", 0o20666, os.makedev(231, 193))
raw("made", 2, b"/dev/made", 2)
raw("write", 1, fd, b"x", 1)
raw("ioctl", 16, fd, 0xc0181b01, 0, 0, 0, 0)
END)";

TEST_P(Container, TheDirectRoutesAreShut) {
  Bundle bundle(GetParam(), {kNode1}, kRoutes);
  EXPECT_EQ(bundle.Run(false).out,
            "node works\nproc works\nioctl-only works\nmade works\nwrite EINVAL\nioctl EFAULT\n");
  EXPECT_EQ(bundle.Run().out,
            "node EACCES\nproc EPERM\nioctl-only EPERM\nmade EPERM\nwrite EACCES\nioctl EACCES\n");
}

TEST_P(Container, OneThatIsGrantedRxe1NeitherSeesNorUsesRxe0) {
  Bundle bundle(
      GetParam(), {kNode1, kCmNode},
      "ls /sys/class/infiniband /dev/infiniband; ibv_devinfo; rdma link; "
      "busybox cat /sys/class/infiniband/*/node_type; mknod /dev/x c 231 192; cat /dev/x; "
      "timeout 5 rping -s -a 192.0.2.1; echo rping $?");
  const Outcome outcome = bundle.Run();
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("hca_id:\trxe1"), HasSubstr("link rxe1/1"), Not(HasSubstr("rxe0")),
                    Not(HasSubstr("uverbs0")), Not(HasSubstr("CA\n1: CA")), HasSubstr("rping 255")))
      << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("/dev/x: No such file"));
  EXPECT_THAT(bundle.Run(false).out, AllOf(HasSubstr("link rxe0/1"), HasSubstr("CA\n1: CA")));
}

TEST_P(Container, AnExecSharesTheQuotaAlsoAfterAnUpgrade) {
  const SiteFile one("policies/one.toml", "rdma.limits.qps = 1");
  const uint16_t port = FreshPort();
  Bundle bundle(GetParam(), {kNode0},
                "ibv_rc_pingpong -g 1 -p " + std::to_string(port) + "; sleep 600");
  const std::string install = "cd " + bundle.folder.path() + "; rm -rf bin; mkdir bin; cp " +
                              Built("rdmashim-runtime") + " " + Built("librdmashim.so") + " bin";
  Shell(install);
  bundle.wrapper = bundle.folder.path() + "/bin/rdmashim-runtime";
  bundle.spec["annotations"]["rdmashim.policy"] = "one";
  ASSERT_NE(bundle.Start(), 0);
  ASSERT_TRUE(Eventually([&] { return IsListening(port); }));
  Shell(install + "; : >bin/librdmashim.so");

  EXPECT_THAT(bundle.Exec("ibv_rc_pingpong -g 1 -p 1").err,
              HasSubstr("quota rdma.limits.qps is 1"));
  EXPECT_EQ(
      Json::parse(Rdmashim({"status", "--json"}).out)["sandboxes"][0]["limits"]["qps"]["used"], 1);
  // As an engine does it.
  Json process = bundle.spec["process"];
  process["args"] = {"/bin/sh", "-c", "ibv_devinfo; grep Seccomp: /proc/self/status"};
  const auto exec = [&] {
    return Execute(bundle.Command(
        {"exec", "--process", bundle.folder.Write("process.json", process.dump()), bundle.id}));
  };
  EXPECT_THAT(exec().out, AllOf(HasSubstr("rxe0"), HasSubstr("Seccomp:\t2")));
  EXPECT_TRUE(Eventually([] { return Shell("find /run/rdmashim -name 'exec-*'").empty(); }));
  process["capabilities"]["bounding"].push_back("CAP_SYS_ADMIN");
  EXPECT_THAT(exec().err, HasSubstr("do not run it privileged"));
}

TEST_P(Container, ItsOwnProfileStillRefuses) {
  Bundle bundle(
      GetParam(), {kNode0},
      "mkdir /tmp/x; ibv_devinfo -l; python3 -Sc 'import socket; socket.socket(16, 3, 20)'");
  bundle.spec["linux"]["seccomp"] = Json::parse(R"({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
      {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"},
      {"names": ["socket"], "action": "SCMP_ACT_ERRNO", "args": [{"index": 2, "value": 20, "op": "SCMP_CMP_EQ"}]}]})");
  const Outcome outcome = bundle.Run();
  EXPECT_THAT(outcome.out, HasSubstr("1 HCA found:\n\trxe0"));
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("'/tmp/x': Operation not permitted"), HasSubstr("PermissionError")));
}

TEST_P(Container, FailedStartsCrashesAndCyclesLeaveNothing) {
  Bundle bundle(GetParam(), {kNode0}, "exec sleep 600");
  const std::string image = "find " + bundle.folder.path() + "/rootfs";
  const std::string before = Shell(image);
  // runc takes seconds to start under emulation.
  for (int cycle = 0; cycle < (GetParam()[0] == 'c' ? Rounds(5, 50) : Rounds(1, 3)); ++cycle) {
    ASSERT_EQ(Execute(bundle.Command({"create", "-b", bundle.folder.path(), bundle.id})).status, 0);
    ASSERT_EQ(Execute(bundle.Command({"delete", "--force", bundle.id})).status, 0);
    ASSERT_EQ(StateLeft(), "") << cycle;
  }
  EXPECT_EQ(Shell(image), before);

  const pid_t crashing = bundle.Start();
  ASSERT_NE(crashing, 0);
  EXPECT_THAT(Traces(), Not(IsEmpty()));
  kill(crashing, SIGKILL);
  EXPECT_TRUE(Eventually([] { return Traces().empty(); }));
  EXPECT_EQ(Execute(bundle.Command({"delete", bundle.id})).status, 0);

  ASSERT_NE(bundle.Start(), 0);
  kill(std::stoi(Shell("pgrep -x rdmashim-runtim")), SIGKILL);
  EXPECT_TRUE(Eventually([] {
    return Json::parse(Rdmashim({"status", "--json"}).out)["dead_sandboxes"].size() == 1;
  }));
  const Outcome orphaned =
      bundle.Exec("/bin/grep Seccomp: /proc/self/status; /usr/bin/ibv_devinfo");
  EXPECT_EQ(orphaned.out, "Seccomp:\t2\n");
  EXPECT_THAT(orphaned.err, HasSubstr("broker"));
  EXPECT_EQ(Execute(bundle.Command({"delete", "--force", bundle.id})).status, 0);

  bundle.spec["process"]["args"] = {"/absent"};
  bundle.spec["hooks"]["poststop"] = {{{"path", "/bin/true"}}};
  EXPECT_EQ(bundle.Start(), 0);
  sleep(1);
  Execute(bundle.Command({"delete", "--force", bundle.id}));
  EXPECT_NE(bundle.Run().status, 0);
  bundle.Mount("/absent", "/tmp/x");
  EXPECT_NE(bundle.Run().status, 0);
}

TEST_P(CrunContainer, ANodeHasTheOwnerAndModeOfItsSpec) {
  Bundle bundle(GetParam(), {kNode0}, "ibv_devinfo");
  bundle.spec["process"]["user"] = {{"uid", 1000}, {"gid", 1000}};
  for (const int owner : {1000, 1001}) {
    bundle.spec["linux"]["devices"][0].update({{"fileMode", 0600}, {"uid", owner}});
    EXPECT_EQ(bundle.Run().status == 0, owner == 1000);
  }
  for (const int group : {1000, 1001}) {
    bundle.spec["linux"]["devices"][0].update({{"fileMode", 0660}, {"gid", group}});
    EXPECT_EQ(bundle.Run().status == 0, group == 1000);
  }
}

// It asks access() first, which the device cgroup refuses.
TEST_P(CrunContainer, UcxFindsItsDevice) {
  Bundle bundle(GetParam(), {kNode1}, "ucx_info -d");
  EXPECT_THAT(bundle.Run().out, AllOf(HasSubstr("Device: rxe1:1"), Not(HasSubstr("rxe0"))));
}

TEST_P(CrunContainer, AnImageWithMuslIsRefused) {
  Bundle bundle(GetParam(), {kNode0}, "true");
  EXPECT_EQ(bundle.Run().status, 0);
  std::ignore = bundle.folder.Write("rootfs/usr/lib/ld-musl-x86_64.so.1", "");
  EXPECT_THAT(bundle.Run().Messages(), testing::ElementsAre(HasSubstr("its image uses musl")));
}

TEST_P(CrunContainer, OnlyRootMayJoinItEvenIfItsSocketIsOpenToAll) {
  Bundle bundle(GetParam(), {kNode0}, "exec sleep 600");
  ASSERT_NE(bundle.Start(), 0);
  const std::string folder = Shell("printf %s /run/rdmashim/*-*");
  ASSERT_EQ(chmod((folder + "/socket").c_str(), 0666), 0);
  for (const uid_t user : {uid_t{0}, kNobody}) {
    InChild([&] {
      ASSERT_EQ(setuid(user), 0);
      const UniqueFd link = control::Connect(folder + "/socket");
      control::Send(link.get(), control::Kind::kExec, folder);
      control::Frame frame;
      ASSERT_TRUE(control::Receive(link.get(), frame));
      EXPECT_EQ(frame.kind, user == 0 ? control::Kind::kOffer : control::Kind::kError);
    });
  }
}

TEST_P(CrunContainer, NodesMayArriveByBindMount) {
  Bundle bundle(
      GetParam(), {kNode1},
      "ibv_devinfo -l; busybox head -c0 /dev/infiniband/uverbs1; busybox ls /dev/infiniband");
  bundle.spec["linux"].erase("devices");
  bundle.Mount("/dev/infiniband", "/dev/infiniband");
  EXPECT_THAT(bundle.Run(false).err, Not(HasSubstr("denied")));
  const Outcome outcome = bundle.Run();
  EXPECT_EQ(outcome.out, "1 HCA found:\n\trxe1\n\nuverbs1\n");
  EXPECT_THAT(outcome.err, HasSubstr("Permission denied"));
}

TEST_P(CrunContainer, OneThatCannotBeConfinedIsRefused) {
  const SiteFile broken("policies/broken.toml", "rdma.peer = 1");
  for (const auto& [pointer, value, message] :
       std::to_array<std::tuple<const char*, Json, const char*>>({
           {"/process/capabilities/bounding/-", "CAP_SYS_ADMIN", "do not run it privileged"},
           {"/linux/resources/devices/-",
            {{"allow", true}, {"access", "rwm"}},
            "allows every device"},
           {"/linux/resources", Json::object(), "allows every device"},
           {"/linux/devices/0/minor", 193,
            "gives /dev/infiniband/uverbs0 the numbers 231:193, and the host has 231:192"},
           {"/linux/devices/0/path", "/dev/infiniband/uverbs9", "has no such node"},
           {"/mounts/-",
            {{"destination", "/dev"}, {"type", "bind"}, {"source", "/dev"}},
            "no /dev of its own"},
           {"/mounts/-", {{"destination", "/tmp"}, {"type", "cgroup"}}, "leave its device cgroup"},
           {"/hooks/prestart/0/path", "/usr/bin/nvidia-container-runtime-hook", "give them by CDI"},
           {"/linux/seccomp/listenerPath", "/x", "only one"},
           {"/annotations/rdmashim.policy", "../policy", "give it a policy's name"},
           {"/annotations/rdmashim.policy", "$(reboot)\n", R"x(is "$(reboot)\n")x"},
           {"/annotations/rdmashim.policy", "absent", "cannot read the policy"},
           {"/annotations/rdmashim.policy", "broken", "the nearest is rdma.peers"},
       })) {
    Bundle bundle(GetParam(), {kNode0}, "echo ran");
    bundle.spec[Json::json_pointer(pointer)] = value;
    const Outcome outcome = bundle.Run();
    EXPECT_EQ(outcome.status, 125) << pointer;
    EXPECT_THAT(outcome.Messages(), testing::ElementsAre(HasSubstr(message)));
  }
}

TEST_P(CrunContainer, ADeviceCgroupThatIsOnlyOnPaperStopsIt) {
  Bundle bundle(GetParam(), {kNode0}, "echo ran");
  const Words words = {"--cgroup-manager=disabled", "run", "-b", bundle.folder.path(), bundle.id};
  EXPECT_EQ(Execute(bundle.Command(words, false)).out, "ran\n");
  const Outcome outcome = Execute(bundle.Command(words));
  EXPECT_THAT(outcome.out, IsEmpty());
  EXPECT_THAT(outcome.err, HasSubstr("device cgroup does not keep it from the nodes"));
}

TEST_P(CrunContainer, TheCeilingBoundsEveryPolicy) {
  const SiteFile ceiling("policy.toml", "rdma = {devices = 'rxe1', limits.qps = 0}");
  const SiteFile greedy("policies/greedy.toml",
                        "mode = 'audit'\nrdma = {devices = '*', limits.qps = 9}");
  Bundle bundle(GetParam(), {kNode0, kNode1}, "ibv_devinfo -l; timeout 20 ibv_rc_pingpong -g 1");
  EXPECT_THAT(bundle.Run().out, HasSubstr("1 HCA found:\n\trxe1"));
  bundle.spec["annotations"]["rdmashim.policy"] = "greedy";
  const Outcome outcome = bundle.Run();
  EXPECT_THAT(outcome.out, HasSubstr("1 HCA found:\n\trxe1"));
  EXPECT_THAT(outcome.err, HasSubstr("rdma.limits.qps of the site's ceiling"));
  EXPECT_THAT(Execute({.argv = {"ibv_devinfo", "-l"}, .policy = "rdma.devices = 'rxe0'"}).out,
              HasSubstr("0 HCAs found"));
}

TEST_P(CrunContainer, APodsSecondContainerHoldsTheDeviceAndItsNetdevComesEarlyOrLate) {
  for (const bool early : {true, false}) {
    // As a CNI plugin does it. Its addresses become GIDs of the device below it.
    Shell("ip link add rd2 link rd1 type macvlan");
    Bundle pause(GetParam(), {}, "exec sleep 600");
    pause.spec["linux"]["namespaces"].push_back({{"type", "network"}});
    const std::string first = std::to_string(pause.Start());
    EXPECT_THAT(Traces(), IsEmpty());
    Bundle second(GetParam(), {kNode1, kCmNode}, "exec sleep 600");
    second.spec["linux"]["namespaces"].push_back(
        {{"type", "network"}, {"path", "/proc/" + first + "/ns/net"}});
    const std::string move = "ip link set rd2 netns " + first + "; nsenter -n -t " + first +
                             " sh -c 'ip address add 203.0.113.5/24 dev rd2; ip link set rd2 up'";
    if (early) Shell(move);
    ASSERT_NE(second.Start(), 0);
    if (!early) Shell(move);
    // A server that can bind its address listens, and one that cannot exits.
    const Outcome outcome = second.Exec(
        "ls /sys/class/net /sys/class/infiniband; rping -s -a 203.0.113.5 & "
        "until rdma resource show cm_id | grep -q LISTEN; do kill -0 $! || exit; sleep 0.05; done; "
        "kill $!; echo listens; timeout 20 rping -s -a 198.51.100.1; echo $?");
    EXPECT_EQ(outcome.out,
              "/sys/class/infiniband:\nrxe1\n\n/sys/class/net:\nlo\nrd2\nlistens\n255\n")
        << outcome;
    Shell("nsenter -n -t " + first + " ip link del rd2");
  }
}

TEST_P(GpuContainer, ItHasOnlyTheGpuNodesInItsSpec) {
  const StandIns hardware;
  Bundle bundle(GetParam(), {kGpu0, "/dev/nvidiactl", "/dev/gdrdrv"},
                R"(ls /dev/nvidia* /proc/driver/nvidia/gpus; exec python3 -S - <<'END'
import fcntl, os, struct
gpu, control, gdr = (os.open("/dev/" + name, os.O_RDWR) for name in ("nvidia1", "nvidiactl", "gdrdrv"))
for kind in (0x41, 0x5080):
    print(struct.unpack("8I", fcntl.ioctl(control, 0xc020462b, struct.pack("8I", 0, 0, 0, kind, 0, 0, 0, 0)))[7])
print(fcntl.ioctl(gdr, 0x40047401))
os.mknod("/dev/other", 0o20666, os.makedev(195, 0))
os.open("/dev/other", os.O_RDWR)
END)");
  const Outcome outcome = bundle.Run();
  EXPECT_EQ(outcome.out,
            "/dev/nvidia1\n/dev/nvidiactl\n\n/proc/driver/nvidia/gpus:\n0000:04:00.0\n0\n34\n0\n")
      << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("FileNotFoundError"));
}

}  // namespace
}  // namespace rdmashim::test
