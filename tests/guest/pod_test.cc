// Pods and NVIDIA's chains, with specs as containerd and NVIDIA's runtime write them. `./dev
// interop` has the real engines.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <csignal>
#include <list>

#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/files.h"
#include "control/label.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

class Pod : public testing::Test {
 protected:
  // The first is the pause container.
  Bundle& Add(const std::string& name, const Words& nodes, const std::string& script,
              const char* runtime = "crun") {
    Bundle& bundle = containers_.emplace_back(runtime, nodes, script);
    bundle.root = containers_.front().state.path() + "/k8s.io";
    bundle.spec["annotations"] = {{"io.kubernetes.cri.sandbox-id", containers_.front().id},
                                  {"io.kubernetes.cri.sandbox-namespace", "physics"},
                                  {"io.kubernetes.cri.sandbox-name", "train"},
                                  {"io.kubernetes.cri.container-name", name}};
    bundle.Mount(containers_.front().folder.path(), "/tmp/shared");
    bundle.spec["mounts"].back()["options"] = {"bind", "rw"};
    for (const char* program : {"escapee", "escapee_static"})
      bundle.Mount(Built(program), std::string("/tmp/") + program);
    return bundle;
  }

  static Json Sandboxes() { return Json::parse(Rdmashim({"status", "--json"}).out)["sandboxes"]; }

  void TearDown() override {
    while (!containers_.empty()) containers_.pop_back();
    EXPECT_TRUE(Eventually([] { return Traces().empty(); })) << Traces();
    Shell("cd /sys/fs/cgroup; [ ! -e pod-test ] || find pod-test -type d -delete");
  }

  static constexpr const char* kIdle = "exec sleep 600";

 private:
  std::list<Bundle> containers_;
};

TEST_F(Pod, ItsContainersShareAQuotaAndOneWithoutDevicesCannotUseTheirFds) {
  const SiteFile tenant("tenants/namespace/physics.toml", "rdma.limits.qps = 1");
  ASSERT_NE(Add("", {}, kIdle).Start(), 0);
  // The pod keeps the layers that it began with.
  const SiteFile broken("tenants/namespace/physics.toml", "rdma.peer = 1");
  const uint16_t port = FreshPort();
  Bundle& holder =
      Add("holder", {kNode0},
          "/tmp/escapee give /tmp/shared/socket & ibv_rc_pingpong -g 1 -p " + std::to_string(port));
  ASSERT_NE(holder.Start(), 0);
  ASSERT_TRUE(Eventually([&] { return IsListening(port); }));

  Bundle& second = Add("second", {kNode1}, "ibv_devinfo -l; timeout 20 ibv_rc_pingpong -g 1 -p 1");
  const Outcome refused = second.Run();
  EXPECT_THAT(refused.out, HasSubstr("1 HCA found:\n\trxe1"));
  EXPECT_THAT(refused.err, HasSubstr("namespace/physics.toml"));
  Bundle& plain = Add("plain", {}, "echo $LD_PRELOAD; /tmp/escapee_static /tmp/shared/socket");
  EXPECT_EQ(plain.Run(false).out, "\nopen: ENOENT, sent fd: works\n");
  EXPECT_EQ(plain.Run().out, "\nopen: ENOENT, sent fd: EACCES\n");

  ASSERT_TRUE(Eventually([] { return Sandboxes()[0]["container"] == "holder"; })) << Sandboxes();
  ASSERT_EQ(Sandboxes().size(), 1);
  EXPECT_EQ(Sandboxes()[0]["refusals"]["rdma.limits.qps"], 1);
  EXPECT_EQ(Execute(holder.Command({"delete", "--force", holder.id})).status, 0);
  second.spec["process"]["args"] = {"ibv_rc_pingpong", "-g", "1", "-p", "1", "127.0.0.1"};
  EXPECT_THAT(second.Run().out, HasSubstr("local address"));
}

TEST_F(Pod, ALaunchInsideItIsAFurtherLayerForItsDescendantsAlone) {
  Bundle& pause = Add("", {}, kIdle);
  ASSERT_NE(pause.Start(), 0);
  std::ignore = pause.folder.Write("own.toml", "rdma.devices = 'rxe1'");
  std::ignore = pause.folder.Write("wide.toml", "rdma.devices = '*'");
  const Outcome outcome =
      Add("main", {kNode0, kNode1},
          "cd /tmp/shared; list='ibv_devinfo -l | grep -o rxe. | xargs'; "
          "RDMASHIM_POLICY=own.toml sh -c \"$list; unset RDMASHIM_POLICY; sh -c '$list'; "
          "RDMASHIM_POLICY=wide.toml sh -c '$list'\"; sh -c \"$list\"")
          .Run();
  EXPECT_EQ(outcome.out, "rxe1\nrxe1\nrxe1\nrxe0 rxe1\n") << outcome;
}

TEST_F(Pod, OnlyRootOutsideItMayChangeItAndALaterContainerIsUnderTheChange) {
  const SiteFile tenant("tenants/namespace/physics.toml", "");
  ASSERT_NE(Add("", {}, kIdle).Start(), 0);
  const std::string port = std::to_string(FreshPort());
  Bundle& main = Add("main", {kNode0}, "ibv_rc_pingpong -g 1 -p " + port);
  main.Mount(Built("rdmashim"), "/tmp/rdmashim");
  ASSERT_NE(main.Start(), 0);
  ASSERT_TRUE(Eventually([&] { return IsListening(std::stoi(port)); }));
  const Json listed = Json::parse(Rdmashim({"connections", "pod:physics/train", "--json"}).out);
  ASSERT_EQ(listed["connections"].size(), 1);
  EXPECT_EQ(listed["connections"][0]["container"], "main");

  const std::string id = listed["connections"][0]["sandbox"];
  EXPECT_EQ(Rdmashim({"connections"}, User::kNobody).out, "No connections.\n");
  for (const Outcome& refused :
       {Rdmashim({"cut", id}, User::kNobody), main.Exec("/tmp/rdmashim cut " + id)}) {
    EXPECT_EQ(refused.status, 125);
    EXPECT_THAT(refused.err, HasSubstr("you have no sandbox"));
  }
  // The broker refuses them too, where its socket is within their reach.
  ASSERT_EQ(chmod(("/run/rdmashim/sandboxes/" + id + "/socket").c_str(), 0666), 0);
  InChild([&] {
    ASSERT_EQ(setuid(kNobody), 0);
    EXPECT_THAT(Exchange(control::Connect("/run/rdmashim/sandboxes/" + id + "/socket"),
                         control::ChangeRequest())
                    .status()
                    .ToString(),
                HasSubstr("another user's"));
  });
  const auto as_root = [&](const Words& prefix) {
    return Execute({.argv = Join(prefix, {Built("rdmashim"), "cut", id}), .mode = Mode::kNative})
        .err;
  };
  EXPECT_THAT(as_root({Built("rdmashim"), "run", "--"}),
              HasSubstr("only a process outside every sandbox"));
  EXPECT_THAT(as_root({"setpriv", "--bounding-set=-sys_admin"}),
              HasSubstr("only root may change it"));
  EXPECT_EQ(Sandboxes()[0]["generation"], 0);

  EXPECT_EQ(Rdmashim({"cut", "pod:physics/train"}).status, 0);
  Bundle& late = Add("late", {kNode0}, "ibv_ud_pingpong -g 1 -p 1 127.0.0.1");
  EXPECT_THAT(late.Run().err, HasSubstr("since `rdmashim cut`"));
  const SiteFile lowered("tenants/namespace/physics.toml", "rdma.limits.pds = 0");
  EXPECT_EQ(Rdmashim({"apply", "--all"}).status, 0);
  EXPECT_THAT(late.Run().err, HasSubstr("rdma.limits.pds"));
}

TEST_F(Pod, ALaunchKeepsItsOwnRulesThroughACutAndAnApply) {
  Bundle& pause = Add("", {}, kIdle);
  ASSERT_NE(pause.Start(), 0);
  const std::string port = std::to_string(FreshPort());
  std::ignore = pause.folder.Write("own.toml", "rdma.limits.qps = 1");
  std::ignore = pause.folder.Write(
      "steps",
      absl::StrCat(
          "ibv_rc_pingpong -g 1 -p ", port,
          " >/dev/null &\n"
          "until [ -e go ]; do sleep 0.2; done; ibv_rc_pingpong -g 1 -p 1 127.0.0.1; kill $!"));
  Child main(Add("main", {kNode0}, "cd /tmp/shared; RDMASHIM_POLICY=own.toml sh steps").Running());
  ASSERT_TRUE(Eventually([&] { return IsListening(std::stoi(port)); }));
  for (const Words& change : {Words{"cut", "namespace:physics", "--reason", "drill"},
                              {"apply", "--all"},
                              {"uncut", "pod:physics/train"}})
    EXPECT_EQ(Rdmashim(change).status, 0) << change[0];
  std::ignore = pause.folder.Write("go", "");
  EXPECT_THAT(main.Wait().Messages(), testing::ElementsAre(HasSubstr("RDMA connections: drill"),
                                                           HasSubstr("rdma.limits.qps")));
}

TEST_F(Pod, LaunchesThatHaveEndedLeaveRoomAndThoseThatRunAreBounded) {
  Bundle& pause = Add("", {}, kIdle);
  ASSERT_NE(pause.Start(), 0);
  // Each takes a seventh of what the launches of a pod may list together.
  std::string peers;
  for (int i = 0; i < 36'000; ++i) absl::StrAppend(&peers, "'lid:", 1 + i % 1000, "',");
  std::ignore = pause.folder.Write("large.toml", "rdma.peers = [" + peers + "]\n");
  const auto launches = [&](int count, const std::string& file, const std::string& command) {
    return Add("main", {kNode0},
               absl::StrCat("cd /tmp; for n in $(seq ", count, "); do { cat ", file,
                            "; echo \"#$n\"; } >$n.toml; RDMASHIM_POLICY=/tmp/$n.toml ", command,
                            " || { echo $n; exit; }; done; echo all"))
        .Run();
  };
  EXPECT_EQ(launches(9, "shared/large.toml", "/bin/true").out, "all\n");
  const Outcome at_once = launches(9, "shared/large.toml", "sh -c 'sleep 600 &'");
  EXPECT_EQ(at_once.out, "8\n");
  EXPECT_THAT(at_once.err, HasSubstr("let some end"));
  EXPECT_EQ(launches(Rounds(20, 1000), "/dev/null", "/bin/true").out, "all\n");
}

TEST_F(Pod, ALaunchWhosePolicyNeverFinishesCompilingDoesNotHoldUpACut) {
  Bundle& pause = Add("", {}, kIdle);
  ASSERT_NE(pause.Start(), 0);
  // The broker compiles this policy for as long as nobody writes to the FIFO.
  const HostChange endless("mkdir -p /etc/rdmashim; mkfifo /etc/rdmashim/hosts",
                           "rm /etc/rdmashim/hosts");
  std::ignore = pause.folder.Write("own.toml", "rdma.peers = 'host:n1'");
  UniqueFd writer(open("/etc/rdmashim/hosts", O_RDWR | O_CLOEXEC));
  Child main(Add("main", {kNode0}, "RDMASHIM_POLICY=/tmp/shared/own.toml /bin/true").Running());
  const std::string reading = "ls -l /proc/" + Sandboxes()[0]["broker_pid"].dump() + "/fd";
  const auto is_compiling = [&] {
    return Shell(reading).find("/etc/rdmashim/hosts") != std::string::npos;
  };
  ASSERT_TRUE(Eventually(is_compiling));
  EXPECT_EQ(Rdmashim({"cut", "pod:physics/train"}).status, 0);
  EXPECT_TRUE(is_compiling());
  writer = {};
  EXPECT_EQ(main.Wait().status, 125);
}

TEST_F(Pod, AtItsLimitOnProcessesItIsStillListedAndCut) {
  const std::string cgroup = "/sys/fs/cgroup/pod-test";
  Shell("echo +pids >/sys/fs/cgroup/cgroup.subtree_control; mkdir -p " + cgroup);
  const std::string port = std::to_string(FreshPort());
  for (Bundle* one :
       {&Add("", {}, kIdle), &Add("main", {kNode0}, "exec ibv_rc_pingpong -g 1 -p " + port)}) {
    one->spec["linux"]["cgroupsPath"] = "/pod-test/" + one->id;
    ASSERT_NE(one->Start(), 0);
  }
  ASSERT_TRUE(Eventually([&] { return IsListening(std::stoi(port)); }));
  Shell("echo 0 >" + cgroup + "/pids.max");
  EXPECT_EQ(Sandboxes()[0]["cgroup"], cgroup);
  EXPECT_EQ(Json::parse(Rdmashim({"connections", "--json"}).out)["connections"].size(), 1);
  const Outcome cut = Rdmashim({"cut", "pod:physics/train"});
  EXPECT_EQ(cut.status, 0) << cut;
  EXPECT_EQ(Sandboxes()[0]["layers"][0]["kind"], "cut");
  EXPECT_NE(Shell("cat " + cgroup + "/pids.events " + cgroup + "/rdmashim-*/pids.events | sort -u"),
            "max 0\n");
  Shell("echo max >" + cgroup + "/pids.max");
}

TEST_F(Pod, ItsRootCannotPoseAsABrokerOnTheHostsNetwork) {
  const std::string id = "0123456789ab";
  const std::string pose = absl::StrCat(
      "exec python3 -Sc \"import resource, socket, time\n"
      "resource.setrlimit(10, (",
      control::BrokerLabel(id),
      ",) * 2)\n"
      "ends = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2)]\n"
      "for end, name in zip(ends, ('",
      id, "/", control::kProtocol,
      "', 'ba9876543210')):\n"
      "  end.bind(chr(0) + 'rdmashim/' + name); end.listen(99)\n"
      "time.sleep(600)\"");
  const auto has_posed = [] {
    return ReadFile("/proc/net/unix").find("ba9876543210") != std::string::npos;
  };
  {
    const Child unconfined({.argv = {"sh", "-c", pose}, .mode = Mode::kNative});
    ASSERT_TRUE(Eventually(has_posed));
    EXPECT_EQ(Json::parse(Rdmashim({"status", "--json"}).out)["missed"].size(), 2);
  }
  ASSERT_TRUE(Eventually([&] { return !has_posed(); }));
  for (Bundle* one : {&Add("", {}, kIdle), &Add("main", {}, pose)}) {
    one->spec["linux"]["cgroupsPath"] = "/pod-test/" + one->id;
    ASSERT_NE(one->Start(), 0);
  }
  ASSERT_TRUE(Eventually(has_posed));
  const Outcome status = Rdmashim({"status", "--json"});
  EXPECT_EQ(status.status, 0) << status;
  EXPECT_EQ(Json::parse(status.out)["sandboxes"].size(), 1);
}

TEST_F(Pod, ItsBrokerOutlivesThePauseContainer) {
  Bundle& pause = Add("", {}, kIdle);
  ASSERT_NE(pause.Start(), 0);
  ASSERT_NE(Add("main", {kNode0}, kIdle).Start(), 0);
  EXPECT_EQ(Execute(pause.Command({"delete", "--force", pause.id})).status, 0);
  EXPECT_EQ(Rdmashim({"cut", "pod:physics/train"}).status, 0);
}

TEST_F(Pod, OnlyAJobsBrokerCanBeStoppedAndOnlyRootWithItsCapabilitiesMayAsk) {
  ASSERT_NE(Add("", {}, kIdle).Start(), 0);
  const std::string socket =
      "/run/rdmashim/sandboxes/" + Sandboxes()[0]["sandbox"].get<std::string>() + "/socket";
  for (const bool is_admin : {true, false}) {
    InChild([&] {
      ASSERT_TRUE(is_admin || DropCapabilities(CapabilityBit(CAP_SYS_ADMIN)));
      const UniqueFd link = control::Connect(socket);
      control::Send(link.get(), control::Kind::kStop);
      control::Frame frame;
      ASSERT_TRUE(control::Receive(link.get(), frame));
      EXPECT_THAT(std::string(frame.body()),
                  HasSubstr(is_admin ? "no Slurm job" : "only root's engines"));
    });
  }
  EXPECT_EQ(Sandboxes().size(), 1);
}

TEST_F(Pod, NoContainerGetsABrokerOfItsOwnIfThePodHasNone) {
  Add("", {}, kIdle);
  const Outcome outcome = Add("main", {kNode0}, "echo ran").Run();
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(outcome.err, HasSubstr("the pod has no broker"));
}

TEST_F(Pod, EachContainersOwnStreamIsItsLog) {
  const SiteFile tenant("tenants/namespace/physics.toml",
                        "rdma.limits.pds = 0\naudit.file = '/dev/stdout'");
  ASSERT_NE(Add("", {}, kIdle).Start(), 0);
  EXPECT_THAT(Add("main", {kNode0}, "ibv_rc_pingpong -g 1").Run().out,
              HasSubstr(R"("namespace":"physics","pod":"train","container":"main")"));
}

TEST_F(Pod, OnlyContainerdNamesItsTenant) {
  const SiteFile tenant("tenants/namespace/physics.toml", "rdma.devices = []");
  Bundle& bundle = Add("main", {kNode0}, "ibv_devinfo -l");
  EXPECT_THAT(bundle.Run().out, HasSubstr("0 HCAs"));
  bundle.root = bundle.state.path();
  EXPECT_THAT(bundle.Run().out, HasSubstr("1 HCA"));
  bundle.spec["annotations"]["io.kubernetes.pod.namespace"] = "physics";
  EXPECT_THAT(bundle.Run().err, HasSubstr("only containerd vouches"));
}

TEST_F(Pod, NoContainerStartsOnceItsBrokerHasDied) {
  ASSERT_NE(Add("", {}, kIdle).Start(), 0);
  kill(Sandboxes()[0]["broker_pid"], SIGKILL);
  const Outcome outcome = Add("late", {}, "echo ran").Run();
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(outcome.err, HasSubstr("delete the pod"));
  const Outcome applied = Rdmashim({"apply", "--all"});
  EXPECT_EQ(applied.status, 125);
  EXPECT_THAT(applied.err, HasSubstr("end it with `kubectl delete pod -n physics train`"));
}

TEST_F(Pod, InAUserNamespaceANodeHasTheHostsMode) {
  const auto map = [](Bundle& bundle, const std::string& pause) {
    for (const std::string type : {"user", "network"}) {
      Json entry = {{"type", type}};
      if (!pause.empty())
        entry["path"] = "/proc/" + pause + "/ns/" + (type == "user" ? type : "net");
      bundle.spec["linux"]["namespaces"].push_back(entry);
    }
    for (const char* ids : {"uidMappings", "gidMappings"}) {
      bundle.spec["linux"][ids] = {{{"containerID", 0}, {"hostID", 100000}, {"size", 65536}}};
    }
  };
  Bundle& pause = Add("", {}, kIdle, "runc");
  map(pause, "");
  const pid_t first = pause.Start();
  ASSERT_NE(first, 0);
  Bundle& main = Add("main", {kNode0}, "ibv_devinfo | grep -o rxe.; /tmp/escapee_static", "runc");
  map(main, std::to_string(first));
  main.spec["linux"]["devices"][0]["fileMode"] = 0660;  // as CDI gives it
  EXPECT_EQ(main.Run(false).out, "rxe0\nopen: works\n");
  const Outcome outcome = main.Run();
  EXPECT_EQ(outcome.out, "rxe0\nopen: EACCES\n") << outcome;
  const HostChange mode(std::string("chmod 660 ") + kNode0, std::string("chmod 666 ") + kNode0);
  for (const bool wrapped : {false, true}) EXPECT_EQ(main.Run(wrapped).out, "open: EACCES\n");
}

TEST(RuntimeOption, ItsPolicyAndTheAnnotationsBothHold) {
  const SiteFile first("policies/first.toml", "rdma.devices = 'rxe1'");
  const SiteFile second("policies/second.toml", "rdma = {devices = '*', limits.pds = 0}");
  Bundle bundle("crun", {kNode0, kNode1}, "ibv_devinfo -l; ibv_rc_pingpong -g 1");
  bundle.spec["annotations"]["rdmashim.policy"] = "second";
  const Outcome outcome = Execute(
      bundle.Command({"--rdmashim-policy=first", "run", "-b", bundle.folder.path(), bundle.id}));
  EXPECT_THAT(outcome.out, HasSubstr("1 HCA found:\n\trxe1"));
  EXPECT_THAT(outcome.err, HasSubstr("rdma.limits.pds"));
  EXPECT_EQ(Execute(bundle.Command({"--rdmashim-policy=first", "list"})).status, 0);
}

// A stand-in for NVIDIA's runtime: it adds a GPU to the spec, and calls crun.
constexpr const char* kToolkit = R"(#!/usr/bin/python3 -S
import json, os, sys
if "--bundle" in sys.argv:
    path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
    spec = json.load(open(path))
    gpu = {"type": "c", "major": 195, "minor": 1}
    spec["linux"]["devices"].append({**gpu, "path": "/dev/nvidia1", "fileMode": 0o666})
    spec["linux"]["resources"]["devices"].append({**gpu, "allow": True, "access": "rw"})
    json.dump(spec, open(path, "w"))
os.execvp("crun", ["crun", *sys.argv[1:]])
)";

TEST(NvidiaChain, ARuntimeInsideTheWrapperAddsNoGpu) {
  const StandIns hardware;
  const Scratch tools;
  for (const auto& [name, pointer, value, message] :
       std::to_array<std::tuple<const char*, const char*, Json, const char*>>(
           {{"script", "/process/env/-", "NVIDIA_VISIBLE_DEVICES=all", "asks for GPUs"},
            {"script", "/annotations/cdi.k8s.io~1gpu", "nvidia.com/gpu=0", "asks for GPUs"},
            {"script",
             "/mounts/-",
             {{"destination", "/var/run/nvidia-container-devices/0"},
              {"type", "tmpfs"},
              {"source", "tmpfs"}},
             "asks for GPUs"},
            {"nvidia-container-runtime.real", "/process/env/-", "A=1", "/dev/nvidia1 opens"}})) {
    const std::string runtime = tools.Write(name, kToolkit);
    Shell("chmod +x " + runtime);
    Bundle bundle(runtime, {}, "busybox head -c0 /dev/nvidia1 && echo opened");
    bundle.spec[Json::json_pointer(pointer)] = value;
    EXPECT_EQ(bundle.Run(false).out, "opened\n");
    const Outcome outcome = bundle.Run();
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

TEST(NvidiaChain, TheNodesMayBeOnlyInTheDriversContainer) {
  const StandIns hardware;
  Bundle bundle("crun", {kGpu0, "/dev/nvidiactl"},
                "true 3<>/dev/nvidiactl 4<>/dev/nvidia1 && echo opened; busybox head -c0 "
                "/dev/nvidia1 && echo escaped");
  const HostChange moved(
      "mkdir -p /run/nvidia/driver/dev; mount -t tmpfs tmpfs /run/nvidia/driver/dev; "
      "mv /dev/nvidia1 /dev/nvidiactl /run/nvidia/driver/dev",
      // Moved back, they would outlast the module, as the kernel removes only its own nodes.
      "umount /run/nvidia/driver/dev");
  EXPECT_EQ(bundle.Run(false).out, "opened\nescaped\n");
  const Outcome outcome = bundle.Run();
  EXPECT_EQ(outcome.out, "opened\n") << outcome;
  for (const Mode mode : {Mode::kNative, Mode::kRun}) {
    EXPECT_EQ(Execute({.argv = {"busybox", "head", "-c0", "/run/nvidia/driver/dev/nvidia1"},
                       .mode = mode})
                      .status == 0,
              mode == Mode::kNative);
  }
}

}  // namespace
}  // namespace rdmashim::test
