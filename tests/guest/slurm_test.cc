// The plug-in, the PAM module and the node's guard, under a stand-in for Slurm.
#include <fcntl.h>
#include <linux/bpf.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstring>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "confine/device_program.h"
#include "slurm/exempt_users.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/standin.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Slurm : public testing::Test {
 protected:
  static constexpr const char* kUverbs = "/dev/infiniband/uverbs0";
  static constexpr const char* kCm = "/dev/infiniband/rdma_cm";
  static constexpr const char* kWatchers = "/sys/fs/cgroup/rdmashim-guard/cgroup.procs";

  void TearDown() override {
    for (const char* job : {"--job=1", "--job=2", "--job=3", "--job=4"}) Hooks({"epilog", job});
    EXPECT_EQ(Rdmashim({"guard", "--lift"}).status, 0);
    Shell("cd /sys/fs/cgroup; [ ! -e standin_slurm ] || find standin_slurm -type d -delete");
  }

  static Outcome Hooks(Words words, const Words& env = {}) {
    words.insert(words.begin(), {Built("standin_slurm"), Built("spank_rdmashim.so")});
    return Execute({.argv = words, .mode = Mode::kNative, .env = env});
  }
  static void StartSlurmd() { ASSERT_EQ(Hooks({"slurmd"}).err, ""); }
  static void StartJob() { ASSERT_EQ(Hooks({"prolog", "--job=1"}).err, ""); }
  static Outcome Step(const std::string& script) { return Hooks({"step", "--job=1", script}); }

  static Outcome Login(const std::string& script, const std::string& arguments = "") {
    const Scratch folder;
    std::ignore = folder.Write(
        "login", absl::StrCat("session required ", Built("pam_rdmashim.so"), " ", arguments, "\n"));
    return Execute({.argv = {Built("standin_slurm"), folder.path(), "login", "nobody", script},
                    .mode = Mode::kNative});
  }

  // The errno with which that user's own open fails, outside every job.
  static int OpenAs(const std::string& path, uid_t user = kNobody, bool as_own_root = false) {
    const pid_t child = fork();
    if (child == 0) {
      if (setuid(user) != 0) _exit(255);
      if (as_own_root) {
        prctl(PR_SET_DUMPABLE, 1);
        if (unshare(CLONE_NEWUSER) != 0) _exit(255);
        WriteAll(open("/proc/self/uid_map", O_WRONLY), absl::StrCat("0 ", user, " 1"));
        if (getuid() != 0) _exit(255);
      }
      _exit(ErrorOf(open(path.c_str(), O_RDONLY | O_NONBLOCK)));
    }
    int status = 0;
    waitpid(child, &status, 0);
    return WEXITSTATUS(status);
  }

  // A script that prints "opens" or "shut", for an open that the shim does not see.
  static std::string Tries(const std::string& path) {
    return "busybox sh -c 'true <" + path + "' 2>/dev/null && echo opens || echo shut";
  }

  static HostChange LateDriver(const std::string& parameters) {
    return {"insmod /run/standin/standin_late.ko " + parameters, "rmmod standin_late"};
  }

  // Leaves the guard as it is, whatever loads.
  static void KillWatcher() {
    Shell("echo 1 >/sys/fs/cgroup/rdmashim-guard/cgroup.kill");
    ASSERT_TRUE(Eventually([] { return ReadFile(kWatchers).empty(); }));
  }

  static Json DoctorOn(const std::string& name, User user = User::kRoot) {
    const Json report = Json::parse(Rdmashim({"doctor", "--json"}, user).out);
    for (const Json& check : report["checks"]) {
      if (check["name"] == name) return check;
    }
    return {{"state", "absent"}, {"text", ""}};
  }
};

TEST_F(Slurm, SlurmdShutsTheNodesToUsersOutsideJobsUntilTheGuardIsLifted) {
  const auto nodes = {kUverbs, kCm, "/dev/infiniband/umad0"};
  ASSERT_EQ(Hooks({"srun"}).status, 0);
  for (const char* node : nodes) EXPECT_EQ(OpenAs(node), 0) << node;
  EXPECT_EQ(OpenAs(kUverbs, kNobody, true), 0);

  StartSlurmd();
  StartSlurmd();
  EXPECT_EQ(std::ranges::count(ReadFile(kWatchers), '\n'), 1);
  for (const char* node : nodes) {
    EXPECT_EQ(OpenAs(node), EPERM) << node;
    EXPECT_EQ(OpenAs(node, 0), 0) << node;
  }
  EXPECT_EQ(OpenAs(kUverbs, kNobody, true), EPERM);
  const Outcome voluntary = Execute({.argv = {"ibv_devinfo"}, .user = User::kNobody});
  EXPECT_THAT(voluntary.err, HasSubstr("gives its devices only to jobs; run this in a job"));
  EXPECT_EQ(Rdmashim({"guard", "--lift"}, User::kNobody).status, 125);

  EXPECT_EQ(Rdmashim({"guard", "--lift"}).status, 0);
  for (const char* node : nodes) EXPECT_EQ(OpenAs(node), 0) << node;
  EXPECT_FALSE(Exists("/var/lib/rdmashim/guarded") || Exists(kWatchers));
}

TEST_F(Slurm, EveryUnrelatedNodeOfTheGuestIsAsOpenAsBefore) {
  const std::string list =
      "find /dev -type c ! -path '/dev/infiniband/*' -exec setpriv --ruid=65534 sh -pc "
      "'for node; do if [ -r $node ]; then echo $node; fi; done' sh {} + | sort";
  const std::string native = Shell(list);
  ASSERT_THAT(native, AllOf(HasSubstr("/dev/fuse"), HasSubstr("/dev/cpu_dma_latency"),
                            HasSubstr("/dev/vport"), HasSubstr("/dev/tty1")));
  StartSlurmd();
  EXPECT_EQ(Shell(list), native);
  EXPECT_EQ(Shell(absl::StrCat("setpriv --ruid=65534 sh -pc '[ -r ", kCm, " ] || echo no'")),
            "no\n");
}

TEST_F(Slurm, SystemAccountsAndNamedUsersKeepTheirDevicesButNotInAJob) {
  StartJob();
  constexpr uid_t kDaemon = 1;
  constexpr uid_t kLowPerson = 777;  // as from a directory
  EXPECT_EQ(OpenAs(kUverbs, kDaemon), 0);
  EXPECT_EQ(OpenAs(kUverbs, kLowPerson), EPERM);
  EXPECT_EQ(Login(Tries(kUverbs) + "; grep Seccomp: /proc/self/status").out, "shut\nSeccomp:\t2\n");
  {
    const SiteFile list("exempt-users",
                        "nobody # an administrator\nno-such-user 3000000000-3000000009\n");
    EXPECT_TRUE(Eventually([] { return OpenAs(kUverbs) == 0; }));
    EXPECT_EQ(OpenAs(kUverbs, 3000000009), 0);
    EXPECT_EQ(OpenAs(kUverbs, 3000000010), EPERM);
    EXPECT_EQ(Login(Tries(kUverbs) + "; grep Seccomp: /proc/self/status").out,
              "opens\nSeccomp:\t0\n");
    EXPECT_EQ(Step(Tries(kUverbs)).out, "shut\n");
    const Outcome set = Rdmashim({"guard"});
    EXPECT_EQ(set.status, 125);
    EXPECT_THAT(set.err, HasSubstr("exempt-users:2: no-such-user is no user"));
  }
  EXPECT_TRUE(Eventually([] { return OpenAs(kUverbs) == EPERM; }));
}

TEST_F(Slurm, TheWatcherKeepsItsListWhileTheFileIsBeingWritten) {
  const SiteFile list("exempt-users", "7001\n");
  StartSlurmd();
  UniqueFd writer(open("/etc/rdmashim/exempt-users", O_WRONLY | O_TRUNC | O_CLOEXEC));
  ASSERT_TRUE(WriteAll(writer.get(), "700"));
  const SiteFile wakes_the_watcher("other", "");
  sleep(5);  // longer than a reader waits for a writer
  EXPECT_EQ(OpenAs(kUverbs, 7001), 0);
  EXPECT_EQ(OpenAs(kUverbs, 700), EPERM);

  ASSERT_TRUE(WriteAll(writer.get(), "2\n"));
  writer = UniqueFd();
  EXPECT_TRUE(Eventually([] { return OpenAs(kUverbs, 7002) == 0; }));
  EXPECT_EQ(OpenAs(kUverbs, 7001), EPERM);
}

TEST_F(Slurm, TheProgramIsLoadedAgainOnlyIfItWouldDiffer) {
  // The kernel numbers programs in the order of their loading.
  const auto newest_program = [] {
    bpf_attr next;
    std::memset(&next, 0, sizeof next);
    while (syscall(SYS_bpf, BPF_PROG_GET_NEXT_ID, &next, sizeof next) == 0)
      next.start_id = next.next_id;
    return next.start_id;
  };
  StartSlurmd();
  const uint32_t first = newest_program();
  StartJob();
  EXPECT_EQ(newest_program(), first);
  const SiteFile list("exempt-users", "7001\n");
  EXPECT_TRUE(Eventually([&] { return newest_program() > first; }));
}

TEST_F(Slurm, TheKernelTakesTheLongestListOfExemptUsers) {
  std::string users;
  const size_t room = slurm::ExemptUsers::kMostRanges - slurm::ExemptUsers::Read().ranges.size();
  for (size_t i = 0; i < room; ++i) absl::StrAppend(&users, 5000 + 2 * i, "\n");
  const SiteFile list("exempt-users", users);
  StartSlurmd();
  const auto last = static_cast<uid_t>(5000 + 2 * (room - 1));
  EXPECT_EQ(OpenAs(kUverbs, last), 0);
  EXPECT_EQ(OpenAs(kUverbs, last - 1), EPERM);
}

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

TEST_F(Slurm, ALoginThatComesBeforeSlurmdSetsTheGuard) {
  EXPECT_EQ(Login(Tries(kUverbs)).out, "shut\n");
}

TEST_F(Slurm, TheWatcherDoesNotKeepItsStartersLimits) {
  Shell("prlimit --cpu=100 --nofile=64 " + Built("rdmashim") + " guard");
  const std::string limit =
      absl::StrCat("prlimit --raw --noheadings -o SOFT -p $(cat ", kWatchers, ")");
  EXPECT_EQ(Shell(limit + " --cpu"), "unlimited\n");
  EXPECT_GE(std::stoi(Shell(limit + " --nofile")), 1024);
}

TEST_F(Slurm, AGuardThatCannotOutlastABootHoldsAndFailsTheCommand) {
  const HostChange no_folder("touch /var/lib/rdmashim", "rm /var/lib/rdmashim");
  const Outcome set = Rdmashim({"guard"});
  EXPECT_EQ(set.status, 125);
  EXPECT_THAT(set.err, HasSubstr("after a boot the node has no guard"));
  EXPECT_EQ(OpenAs(kUverbs), EPERM);
}

TEST_F(Slurm, InstallingThePackageGuardsNothingAndRemovingItLiftsTheGuard) {
  const Scratch database;
  const std::string dpkg = "dpkg --force-depends --admindir=" + database.path();
  {
    const HostChange installed(dpkg + " -i " + Built("package/rdmashim_*.deb"),
                               dpkg + " -P rdmashim");
    // What systemd would do at boot.
    const std::string boot =
        "unit=/usr/lib/systemd/system/multi-user.target.wants/rdmashim-guard.service; test -f "
        "$unit; "
        "[ ! -e $(sed -n s/^ConditionPathExists=//p $unit) ] || $(sed -n s/^ExecStart=//p $unit)";
    Shell(boot);
    EXPECT_EQ(OpenAs(kUverbs), 0);
    StartSlurmd();
    KillWatcher();
    ASSERT_TRUE(confine::DetachDeviceProgram().ok());
    Shell(boot);
    EXPECT_EQ(OpenAs(kUverbs), EPERM);
  }
  EXPECT_EQ(OpenAs(kUverbs), 0);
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
  Child step({.argv = {Built("standin_slurm"), Built("spank_rdmashim.so"), "step", "--job=1",
                       absl::StrCat("ibv_rc_pingpong -g 1 -p ", port, " & until [ -e ", go,
                                    " ]; do sleep 0.2; done; kill $!")},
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

TEST_F(Slurm, RdmaCmIsGuardedWhenItLoadsAfterTheFirstStep) {
  const std::string load = "[ -e /sys/module/rdma_ucm ] || insmod /run/standin/rdma_ucm.ko";
  const HostChange unloaded("until rmmod rdma_ucm; do sleep 0.2; done", load);
  StartJob();
  EXPECT_EQ(Step("true").status, 0);
  KillWatcher();
  Shell(load);
  EXPECT_EQ(OpenAs(kCm), EPERM);
  EXPECT_EQ(Step(Tries(kCm) + "; true <" + kCm + " && echo served").out, "shut\nserved\n");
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

TEST_F(Slurm, ALateDriverIsShutUntilItIsKnownToBeUnrelated) {
  const auto opens = [] { return OpenAs("/dev/late") == 0; };
  for (const char* kind : {"misc=0", "misc=1"}) {
    StartSlurmd();
    KillWatcher();
    const HostChange driver = LateDriver(kind);
    EXPECT_EQ(OpenAs("/dev/late"), EPERM) << kind;
    StartSlurmd();
    EXPECT_TRUE(opens()) << kind;
  }
  // Each of these gets the number that an unrelated driver has just had.
  for (const char* name : {"infiniband_verbs", "infiniband_mad", "nvidia-uvm", "nvidia-caps",
                           "nvidia-caps-imex-channels", "nvidia-nvswitch", "nvidia-nvlink",
                           "nvidia-fs", "gdrdrv", "cxi_user", "hfi1", "kfd"}) {
    {
      const HostChange unrelated = LateDriver("");
      ASSERT_TRUE(Eventually(opens));
    }
    const HostChange guarded = LateDriver(absl::StrCat("name=", name));
    StartSlurmd();  // or the number could still be shut as a vacant one
    EXPECT_EQ(OpenAs("/dev/late"), EPERM) << name;
  }
}

TEST_F(Slurm, ADriverThatNoBrokerServesOpensOnlyInAJobWhosePolicyAllowsIt) {
  const SiteFile policy("policies/no-kfd.toml", "gpu.kfd = false");
  StartJob();
  const Scratch folder;
  const std::string wait = absl::StrCat("touch ", folder.path(), "/$$; until [ -e ", folder.path(),
                                        "/go ]; do sleep 0.2; done; ", Tries("/dev/late"));
  const auto step = [&](Words words) {
    words.insert(words.begin(), {Built("standin_slurm"), Built("spank_rdmashim.so"), "step"});
    return Child({.argv = words, .mode = Mode::kNative});
  };
  Child allowed = step({"--job=1", wait});
  Child forbidden = step({"--job=1", "--rdma-policy=no-kfd", wait});
  ASSERT_TRUE(Eventually([&] { return ListFolder(folder.path()).size() == 2; }));
  const HostChange driver = LateDriver("name=kfd");
  StartSlurmd();
  std::ignore = folder.Write("go", "");
  EXPECT_EQ(allowed.Wait().out, "opens\n");
  EXPECT_EQ(forbidden.Wait().out, "shut\n");
  EXPECT_EQ(OpenAs("/dev/late"), EPERM);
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

TEST_F(Slurm, TheGuardForgetsTheCgroupsThatAreGoneWhenItNeedsRoom) {
  StartSlurmd();
  const confine::JobCgroups jobs = confine::FindJobCgroups().value();
  const std::string live = "/sys/fs/cgroup/standin_slurm";
  std::filesystem::create_directory(live);
  ASSERT_TRUE(jobs.Admit(live, 0).ok());
  // Each pipe has an inode number of its own, as a cgroup has.
  for (uint32_t i = 0; i < confine::JobCgroups::kMost + 100; ++i) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const UniqueFd reader(ends[0]);
    const UniqueFd writer(ends[1]);
    ASSERT_TRUE(jobs.Admit(absl::StrCat("/proc/self/fd/", ends[0]), 0).ok()) << i;
  }
  EXPECT_TRUE(jobs.Has(live));
}

TEST_F(Slurm, DoctorTriesTheGuardAndSaysWhenItCannot) {
  const HostChange slurmd("touch /run/slurmd.pid", "rm /run/slurmd.pid");
  for (const User user : {User::kRoot, User::kNobody})
    EXPECT_THAT(DoctorOn("slurm_guard", user)["text"].dump(), HasSubstr("opens /dev/infiniband/"));
  Child holder({.argv = {"sh", "-c", absl::StrCat("exec 3<", kCm, "; echo held; exec sleep 100")},
                .mode = Mode::kNative,
                .user = User::kNobody});
  ASSERT_TRUE(Eventually([&] { return !holder.OutputSoFar().empty(); }));
  StartSlurmd();
  for (const User user : {User::kRoot, User::kNobody})
    EXPECT_EQ(DoctorOn("slurm_guard", user)["state"], "ok");
  EXPECT_THAT(DoctorOn("slurm_holders")["text"].dump(), HasSubstr(absl::StrCat(" ", holder.pid())));
  EXPECT_THAT(Execute({.argv = {Built("rdmashim"), "doctor"}, .mode = Mode::kRun}).out,
              HasSubstr("it was not tried, as this runs in a sandbox"));
  KillWatcher();
  EXPECT_EQ(DoctorOn("slurm_watcher")["state"], "warn");
  // All that says there is a guard is still there.
  ASSERT_TRUE(confine::DetachDeviceProgram().ok());
  EXPECT_EQ(DoctorOn("slurm_guard")["state"], "fail");
}

TEST_F(Slurm, DoctorFailsAnUnguardedNodeWithThePluginWhileTheControllerIsDown) {
  const HostChange slurmd("touch /run/slurmd.pid", "rm /run/slurmd.pid");
  EXPECT_EQ(DoctorOn("slurm_guard")["state"], "warn");
  const HostChange plugin(
      "mkdir /etc/slurm; echo required spank_rdmashim.so >/etc/slurm/plugstack.conf",
      "rm -r /etc/slurm");
  EXPECT_EQ(DoctorOn("slurm_guard")["state"], "fail");
  Shell("sed -i 's/^/# /' /etc/slurm/plugstack.conf");
  EXPECT_EQ(DoctorOn("slurm_guard")["state"], "warn");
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

}  // namespace
}  // namespace rdmashim::test
