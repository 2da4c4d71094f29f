// What a job, its steps and its logins get.
#include <sys/syscall.h>

#include "confine/device_program.h"
#include "tests/guest/records.h"
#include "tests/guest/slurm_fixture.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(Slurm, AStepPaysForItsGpuMemoryAndLeavesNoHelper) {
  const StandIns hardware;
  const SiteFile ceiling("policy.toml", "gpu.strict = true");
  StartJob();
  const Outcome step = Step(R"x(python3 -Sc "
import fcntl, os, struct
control = os.open('/dev/nvidiactl', os.O_RDWR)
def allocate(*words):
    return struct.unpack('8I', fcntl.ioctl(control, 0xc020462b, struct.pack('4I16x', *words)))
client = allocate(0, 0, 0, 0x41)[2]
allocate(client, client, 1, 0x2080)
_, maker, cgroup, _ = open('/proc/driver/nvidia/objects').read().split()
print(open(f'/proc/{maker}/comm').read(), open('/proc/self/cgroup').read() == f'0::{cgroup}\n')")x");
  EXPECT_EQ(step.out, "rdmashim-gpu\n True\n") << step;
  EXPECT_TRUE(Eventually([] { return Shell("pgrep -x rdmashim-gpu || :").empty(); }));
}

// With no limit, the broker is not told that a registration has ended. It waits 2 s for one that it
// takes to be under way.
TEST_F(Slurm, ARegionIsReleasedAtOnceThoughTheThreadThatMadeItHasNotCalledSince) {
  StartJob();
  const Outcome step = Step(R"x(python3 -Sc "
import ctypes, threading, time
verbs = ctypes.CDLL('libibverbs.so.1')
def call(name, *words):
    function = verbs['ibv_' + name]
    function.restype = ctypes.c_void_p
    return function(*map(ctypes.c_void_p, words))
pd = call('alloc_pd', call('open_device', ctypes.c_void_p.from_address(call('get_device_list', 0)).value))
pages = [ctypes.create_string_buffer(4096) for _ in range(5)]
regions, made = [], threading.Barrier(len(pages) + 1)
def register(page):
    regions.append(call('reg_mr', pd, ctypes.addressof(page), 4096, 1))
    made.wait()
    time.sleep(60)
for page in pages:
    threading.Thread(target=register, args=[page], daemon=True).start()
made.wait()
began = time.monotonic()
print([verbs.ibv_dereg_mr(ctypes.c_void_p(one)) for one in regions], time.monotonic() - began < 8)")x");
  EXPECT_EQ(step.out, "[0, 0, 0, 0, 0] True\n") << step;
}

TEST_F(Slurm, AJobHasItsDevicesOnlyThroughItsBrokerAndKeepsTheGuardInPlace) {
  StartJob();
  const Outcome step = Step("ibv_devinfo -d rxe0; " + Tries(kUverbs));
  EXPECT_THAT(step.out, AllOf(HasSubstr("PORT_ACTIVE"), HasSubstr("shut\n"))) << step;
  const Outcome lift = Rdmashim({"guard", "--lift"});
  EXPECT_EQ(lift.status, 125);
  EXPECT_THAT(lift.err, HasSubstr("job 1 is on this node"));

  ASSERT_TRUE(confine::DetachDeviceProgram().ok());
  const Outcome unguarded = Step("echo ran");
  EXPECT_EQ(unguarded.out, "");
  EXPECT_THAT(unguarded.err, HasSubstr("the node's guard does not keep the task from"));
}

TEST_F(Slurm, ASelectorCoversWhatItDoesForScancelAndAsksNoOtherBroker) {
  // The array 1 has two tasks here, and the heterogeneous job 3 has its second component.
  for (const Words& job : {Words{"--job=1", "--array=1", "--index=1"},
                           {"--job=2", "--array=1", "--index=0"},
                           {"--job=4", "--heterogeneous=3", "--index=1"}})
    ASSERT_EQ(Hooks(Join({"prolog"}, job)).err, "");
  const auto covered = [](const std::string& selector, User user = User::kRoot) {
    const Outcome outcome = Rdmashim({"status", selector, "--json"}, user);
    if (outcome.status != 0) return absl::StrCat("status ", outcome.status);
    std::string jobs;
    for (const Json& one : Json(Json::parse(outcome.out)["sandboxes"])) jobs += one["job"];
    std::ranges::sort(jobs);
    return jobs;
  };
  for (const auto& [selector, jobs] : std::map<std::string, std::string>{{"job:1", "12"},
                                                                         {"job:2", "2"},
                                                                         {"job:1_1", "1"},
                                                                         {"job:1_[0-5]", "12"},
                                                                         {"job:3", "4"},
                                                                         {"job:3+1", "4"},
                                                                         {"job:2,4", "24"},
                                                                         {"job:3+0", "status 125"},
                                                                         {"account:Physics", "124"},
                                                                         {"user:nobody", "124"}})
    EXPECT_EQ(covered(selector), jobs) << selector;
  EXPECT_EQ(covered("job:1", User::kNobody), "12");
  // The job's user has no way into the queue in which root waits.
  EXPECT_EQ(
      Shell(
          "for one in /run/rdmashim/sandboxes/*/*socket; do if setpriv --reuid=65534 test -w $one; "
          "then basename $one; fi; done | uniq"),
      "reader-socket\n");
  EXPECT_EQ(Shell("setpriv --reuid=1 " + Built("rdmashim") + " status"), "No live sandboxes.\n");
  EXPECT_THAT(Rdmashim({"cut", "job:1"}, User::kNobody).err, HasSubstr("only root may change it"));

  const pid_t broker =
      Json::parse(Rdmashim({"status", "job:4", "--json"}).out)["sandboxes"][0]["broker_pid"];
  StopBroker(broker);
  EXPECT_EQ(covered("job:1"), "12");
  kill(broker, SIGCONT);
  ASSERT_EQ(Hooks({"prolog", "--job=3", "--controller=down"}).err, "");
  EXPECT_EQ(covered("job:3"), "34");
  EXPECT_EQ(covered("job:1"), "status 1");
}

TEST_F(Slurm, AStepsMemberEndsWithItSoItsPolicyMayGoAndTheBrokerDoesNotGrow) {
  const Log log;
  const SiteFile ceiling("policy.toml", log.Keys());
  StartJob();
  EXPECT_EQ(Rdmashim({"apply", "job:1"}).status, 0);
  EXPECT_THAT(ReadFile(log.path()), HasSubstr(R"("event":"apply")"));
  const auto fds = [] {
    const Json status = Json::parse(Rdmashim({"status", "--json"}).out);
    return ListFolder("/proc/" + status["sandboxes"][0]["broker_pid"].dump() + "/fd").size();
  };
  const size_t idle = fds();
  for (int step = 0; step < Rounds(4, 1000); ++step) {
    {
      const SiteFile policy("policies/step.toml", absl::StrCat("rdma.limits.pds = 0 #", step));
      ASSERT_THAT(Hooks({"step", "--job=1", "--rdma-policy=step", "ibv_rc_pingpong -g 1"}).err,
                  HasSubstr("rdma.limits.pds"));
    }
    ASSERT_TRUE(Eventually([&] { return fds() <= idle; }));
    ASSERT_EQ(Rdmashim({"apply", "job:1"}).status, 0);
  }
  EXPECT_EQ(Json::parse(
                Rdmashim({"status", "--json"}).out)["sandboxes"][0]["refusals"]["rdma.limits.pds"],
            Rounds(4, 1000));
}

TEST_F(Slurm, ARunningStepIsCutAndToldAndAJobWhoseBrokerHasDiedIsNamed) {
  StartJob();
  const Scratch folder;
  const std::string port = std::to_string(FreshPort());
  const std::string go = folder.path() + "/go";
  Child step({.argv = Standin({"step", "--job=1",
                               absl::StrCat("ibv_rc_pingpong -g 1 -p ", port, " & until [ -e ", go,
                                            " ]; do sleep 0.2; done; kill $!")}),
              .mode = Mode::kNative});
  ASSERT_TRUE(Eventually([&] { return IsListening(std::stoi(port)); }));
  const std::string server = "pid:" + Shell("printf %s $(pgrep -x ibv_rc_pingpong)");
  EXPECT_EQ(Rdmashim({"cut", server, "--reason", "drill"}).status, 0);
  kill(Json::parse(Rdmashim({"status", "--json"}).out)["sandboxes"][0]["broker_pid"], SIGKILL);
  EXPECT_TRUE(
      Eventually([] { return Rdmashim({"status"}).out.find("`scancel 1`") != std::string::npos; }));
  std::ignore = folder.Write("go", "");
  EXPECT_THAT(step.Wait().err,
              HasSubstr("an operator has cut this job's RDMA connections: drill\n"));
  EXPECT_TRUE(Eventually([] { return Rdmashim({"status"}).status == 0; }));
}

TEST_F(Slurm, WhatAnotherPluginRunsInUserInitHasNoDevice) {
  const Scratch folder;
  const std::string giver = folder.path() + "/giver";
  const Child gives({.argv = {Built("escapee"), "give", giver}, .mode = Mode::kNative});
  const std::string escape = Built("escapee_static") + " " + giver;
  ASSERT_TRUE(Eventually([&] {
    return Execute({.argv = {"sh", "-c", escape}, .mode = Mode::kNative, .user = User::kNobody})
               .out == "open: works, sent fd: works\n";
  }));
  StartJob();
  const Outcome step =
      Hooks({"step", "--job=1", "--user-init=" + escape + "; grep NoNewPrivs /proc/self/status",
             "ibv_devinfo -d rxe0"});
  EXPECT_THAT(step.out, AllOf(HasSubstr("open: EPERM, sent fd: ENOSYS\nNoNewPrivs:\t0\n"),
                              HasSubstr("PORT_ACTIVE")))
      << step;
  EXPECT_EQ(Login(escape).out, "open: EPERM, sent fd: ENOSYS\n");
}

TEST_F(Slurm, ThePrologLoadsRdmaCmAsAProgramWould) {
  const Scratch folder;
  const std::string modprobe = folder.Write(
      "modprobe", "#!/bin/sh\n[ $3 != rdma-client-rdma_cm ] || insmod /run/standin/rdma_ucm.ko\n");
  const std::string usual = Shell("tr -d '\\n' </proc/sys/kernel/modprobe");
  const HostChange unloaded(
      absl::StrCat("until rmmod rdma_ucm; do sleep 0.2; done; chmod +x ", modprobe, "; echo ",
                   modprobe, " >/proc/sys/kernel/modprobe"),
      absl::StrCat("echo ", usual, " >/proc/sys/kernel/modprobe; [ -e /sys/module/rdma_ucm ] || ",
                   "insmod /run/standin/rdma_ucm.ko"));
  StartJob();
  EXPECT_EQ(Step(absl::StrCat("true <", kCm, " && echo served")).out, "served\n");
}

TEST_F(Slurm, AStepThatBeginsAfterTheGpuDriverLoadsHasItsIoctlsTrapped) {
  const SiteFile policy("policy.toml", "gpu.dmabuf = false");
  StartJob();
  EXPECT_EQ(Step("true").status, 0);
  const StandIns modules;
  Shell("chmod 666 /dev/nvidia*[0-9lm]");
  // It prints whether an export that the shim does not see has reached the driver.
  const std::string exports = absl::StrCat(
      "python3 -IS -c 'import ctypes, os; gpu = os.open(\"", kGpu0, "\", 2); ",
      "count = lambda: open(\"/proc/driver/nvidia/standin\").read(); before = count(); ",
      "ctypes.CDLL(None).syscall(", SYS_ioctl, ", gpu, ", Export().request(),
      ", ctypes.create_string_buffer(2608)); print(count() != before)'");
  EXPECT_EQ(Shell(exports), "True\n");
  const Outcome step = Step(Tries("/dev/nvidia-uvm") + "; " + exports);
  EXPECT_EQ(step.out, "shut\nFalse\n") << step;
  Hooks({"epilog", "--job=1"});
}

TEST_F(Slurm, NoArgumentOrOptionIsDropped) {
  const auto refuses = [](const Outcome& outcome, const char* text) {
    EXPECT_NE(outcome.status, 0) << text;
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr(text)));
  };
  const SiteFile a("policies/a.toml", "rdma.limits.pds = 1");
  const SiteFile b("policies/b.toml", "rdma.limits.pds = 2");
  StartJob();
  for (const auto& [options, text] : std::vector<std::pair<Words, const char*>>{
           {{"--argument=policy=a"}, "takes no arguments"},
           {{"--rdma-policy="}, "takes the name of a file"},
           {{"--rdma-policy=" + std::string(128, 'a')}, "at most 127 bytes"},
           {{"--rdma-policy=a", "--rdma-policy=b"}, "given twice"},
           {{"--rdma-policy=a", "--rdma-policy=b", "--rdma-policy=a"}, "given twice"}}) {
    for (const char* role : {"srun", "step"}) {
      Words words = {role, "--job=1"};
      words.insert(words.end(), options.begin(), options.end());
      words.emplace_back("echo ran");
      refuses(Hooks(words), text);
    }
  }
  refuses(Hooks({"slurmd", "--argument=debug"}), "takes no arguments");
  refuses(Login("echo ran", "policy=a"), "takes no arguments");
  refuses(Hooks({"step", "--job=1", "--rdma-policy=absent", "echo ran"}), "absent");

  const Words in_job = {"SLURM_SPANK__SLURM_SPANK_OPTION_rdmashim_rdma_policy=a"};
  EXPECT_EQ(Hooks({"srun", "--rdma-policy=a", "--rdma-policy=a"}).status, 0);
  EXPECT_EQ(Hooks({"srun", "--rdma-policy=a", "--rdma-policy=b"}, in_job).status, 0);
  refuses(Hooks({"srun", "--rdma-policy=b", "--rdma-policy=a"}, in_job), "given twice");
}

TEST_F(Slurm, AJobsFactsComeFromTheControllerAndItsSilenceStopsOnlyAJobThatNeedsThem) {
  StartJob();
  EXPECT_THAT(Rdmashim({"status"}).out,
              HasSubstr("job 1, user nobody, partition main, qos normal, account physics"));
  ASSERT_EQ(Hooks({"prolog", "--job=2", "--controller=down"}).err, "");
  EXPECT_EQ(Hooks({"step", "--job=2", "echo ran"}).out, "ran\n");

  const SiteFile qos("tenants/qos/normal.toml", "rdma.limits.pds = 0");
  ASSERT_EQ(Hooks({"prolog", "--job=3"}).err, "");
  EXPECT_THAT(Hooks({"step", "--job=3", "ibv_rc_pingpong -g 1"}).err, HasSubstr("qos/normal.toml"));
  EXPECT_EQ(Hooks({"prolog", "--job=4", "--controller=down"}).status, 0);  // or the node drains
  const Outcome step = Hooks({"step", "--job=4", "echo ran"});
  EXPECT_EQ(step.out, "");
  EXPECT_THAT(step.err, HasSubstr("which QOS"));
}

TEST_F(Slurm, WithRunInJobTheExternStepStartsAndStopsTheBrokerAndLeavesTheSitesPrologAlone) {
  const Scratch folder;
  Child external({.argv = Standin({"extern", "--job=1", "--run-in-job",
                                   absl::StrCat("ibv_devinfo -d rxe0; until [ -e ", folder.path(),
                                                "/end ]; do sleep 0.2; done")}),
                  .mode = Mode::kNative});
  ASSERT_TRUE(
      Eventually([&] { return external.OutputSoFar().find("PORT_ACTIVE") != std::string::npos; }));
  EXPECT_THAT(Rdmashim({"status", "account:physics"}).out, HasSubstr("user nobody"));
  const std::string script = "ibv_devinfo -d rxe0; " + Tries(kUverbs);
  for (const Outcome& outcome : {Step(script), Login(script, "", {"--job=1"})})
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("PORT_ACTIVE"), HasSubstr("shut\n"))) << outcome;
  std::ignore = folder.Write("end", "");
  EXPECT_EQ(external.Wait().status, 0);
  EXPECT_EQ(StateLeft(), "");
}

TEST_F(Slurm, AJobWithNamespacesOfItsOwnIsServedInItsStepsAndLogins) {
  StartJob();
  ASSERT_EQ(Hooks({"extern", "--job=1"}).err, "");
  const std::string script = "ibv_devinfo -d rxe0; " + Tries(kUverbs);
  for (const Outcome& outcome : {Hooks({"step", "--job=1", "--namespaces", script}),
                                 Login(script, "", {"--job=1", "--namespaces"})})
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("PORT_ACTIVE"), HasSubstr("shut\n"))) << outcome;
}

TEST_F(Slurm, AStepHasTheImexChannelThatOnlyItsOwnMountsShow) {
  const StandIns hardware;
  const std::string folder = "/dev/nvidia-caps-imex-channels/";
  const std::string channel =
      Shell("printf -- --imex-channel=%d:1 0x$(stat -c %t " + folder + "channel1)");
  Shell("rm " + folder + "channel1; chmod 666 " + folder + "channel0");
  StartJob();
  const std::string script = absl::StrCat("true <", folder, "channel1 && echo served; ",
                                          Tries(folder + "channel1"), "; ls ", folder);
  // The second step is served after the first one's mounts have gone.
  for (int step = 0; step < 2; ++step) {
    const Outcome outcome = Hooks({"step", "--job=1", channel, script});
    EXPECT_EQ(outcome.out, "served\nshut\nchannel1\n") << outcome;
  }
  EXPECT_EQ(Step("true <" + folder + "channel0 && ls " + folder).out, "channel0\n");
  {
    const SiteFile policy("policies/other.toml", "gpu.imex_channels = 0");
    EXPECT_THAT(Hooks({"step", "--job=1", "--rdma-policy=other", channel, script}).out,
                testing::Not(HasSubstr("served")));
  }
  Hooks({"epilog", "--job=1"});
}

TEST_F(Slurm, WhatAnotherPluginRunsInTaskInitIsServedIfItLoadsTheShim) {
  StartJob();
  const Outcome step =
      Hooks({"step", "--job=1", "--preload=/other/node/librdmashim.so:libm.so.6",
             "--task-init=LD_PRELOAD=$RDMASHIM_PRELOAD ibv_devinfo -d rxe0; " + Tries(kUverbs),
             "echo $LD_PRELOAD ${RDMASHIM_PRELOAD-gone}"});
  EXPECT_EQ(step.err, "");
  EXPECT_THAT(step.out, AllOf(HasSubstr("PORT_ACTIVE"),
                              HasSubstr("shut\nlibm.so.6:" + Built("librdmashim.so") + " gone\n")));
}

}  // namespace
}  // namespace rdmashim::test
