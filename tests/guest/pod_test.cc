// Pods and NVIDIA's chains, with specs as containerd and NVIDIA's runtime write them. `./dev
// interop` has the real engines.
#include <gmock/gmock.h>

#include <csignal>
#include <list>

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
  EXPECT_EQ(Rdmashim({"cut", id}, User::kNobody).status, 125);
  EXPECT_EQ(main.Exec("/tmp/rdmashim cut " + id).status, 125);
  EXPECT_EQ(Sandboxes()[0]["generation"], 0);

  EXPECT_EQ(Rdmashim({"cut", "pod:physics/train"}).status, 0);
  Bundle& late = Add("late", {kNode0}, "ibv_ud_pingpong -g 1 -p 1 127.0.0.1");
  EXPECT_THAT(late.Run().err, HasSubstr("since `rdmashim cut`"));
  const SiteFile lowered("tenants/namespace/physics.toml", "rdma.limits.pds = 0");
  EXPECT_EQ(Rdmashim({"apply", "--all"}).status, 0);
  EXPECT_THAT(late.Run().err, HasSubstr("rdma.limits.pds"));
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
