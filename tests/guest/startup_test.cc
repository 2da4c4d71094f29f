// Starting a sandbox: it either holds, or the program does not run.
#include <fcntl.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/mount.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "protocol/call.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

RDMASHIM_GUEST_SUITE(Startup);
RDMASHIM_ROOT_SUITE(RootStartup);

// Both ways of starting stop with one message, and nothing of the program runs.
void ExpectStops(Launch launch, const std::string& message) {
  launch.argv = {"echo", "it ran"};
  for (const Mode mode : {Mode::kPreload, Mode::kRun}) {
    launch.mode = mode;
    const Outcome outcome = Execute(launch);
    EXPECT_EQ(outcome.status, 125) << outcome;
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr(message)));
  }
}

TEST_P(Startup, BadSettingsStopTheProgram) {
  const User user = GetParam();
  ExpectStops({.user = user, .env = {"RDMASHIM_POLICY=/no/such.toml"}}, "No such file");
  ExpectStops({.user = user, .env = {"RDMASHIM_POLICY=/tmp"}}, "Is a directory");
  ExpectStops({.user = user, .env = {"RDMASHIM_POLICY=/dev/zero"}}, "larger than 1 MiB");
  ExpectStops({.user = user, .policy = "[rdma"}, "policy.toml:1:");
  ExpectStops({.user = user, .policy = "\n[rdma]\ndevice = []"}, "policy.toml:3:1: unknown key");
  ExpectStops({.user = user, .env = {"RDMASHIM_LOG=loud"}}, "RDMASHIM_LOG");
  if (IsRoot()) return;
  ExpectStops({.user = user, .policy = "", .before_exec = [] { chmod("policy.toml", 0600); }},
              "Permission denied");
}

TEST_P(Startup, AKernelThatLacksAFeatureStopsTheProgram) {
  const auto without = [](int number, int error) {
    return Launch{.user = GetParam(), .before_exec = [=] { BreakSyscall(number, error); }};
  };
  ExpectStops(without(SYS_landlock_create_ruleset, ENOSYS), "Landlock is not available");
  ExpectStops(without(SYS_landlock_restrict_self, EPERM), "cannot apply the Landlock ruleset");
  ExpectStops(without(SYS_seccomp, EINVAL), "cannot install a seccomp listener");
  ExpectStops(without(SYS_madvise, EINVAL), "needs Linux 5.14");
}

TEST_P(RootStartup, TheAdviceOnLandlockFitsTheReasonForItsAbsence) {
  for (const auto& [error, advice] : {std::pair(EOPNOTSUPP, "; add landlock to lsm="),
                                      {EPERM, "; allow the landlock_* calls"},
                                      {ENOSYS, "; boot a kernel that has it"}}) {
    ExpectStops(
        {.before_exec = [error = error] { BreakSyscall(SYS_landlock_create_ruleset, error); }},
        advice);
  }
}

// With UNAME26 the kernel gives an old version, as a vendor's with backports does.
TEST_P(RootStartup, AnOlderKernelIsJudgedByWhatItHas) {
  const auto older = [](const std::function<void()>& take_away) {
    return Launch{.argv = {"ibv_devinfo", "-d", "rxe0"}, .before_exec = [=] {
                    personality(UNAME26);
                    take_away();
                  }};
  };
  EXPECT_THAT(Execute(older([] {})).out, HasSubstr("PORT_ACTIVE"));
  ExpectStops(older([] { BreakSyscall(SYS_pidfd_getfd, ENOSYS); }), "lacks pidfd_getfd");
  ExpectStops(
      older([] {
        scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
        const scmp_arg_cmp is_it = {1, SCMP_CMP_MASKED_EQ, UINT32_MAX, SECCOMP_IOCTL_NOTIF_ADDFD};
        seccomp_rule_add_array(filter, SCMP_ACT_ERRNO(EINVAL), SCMP_SYS(ioctl), 1, &is_it);
        seccomp_load(filter);
      }),
      "lacks SECCOMP_ADDFD_FLAG_SEND");
}

TEST_P(RootStartup, AHostThatCannotKeepTheWindowStopsTheProgram) {
  const HostChange lowest("sysctl vm.mmap_min_addr=131072", "sysctl vm.mmap_min_addr=65536");
  ExpectStops({}, "vm.mmap_min_addr is 131072");
}

TEST_P(RootStartup, AProcThatShowsOnlyProcessesStopsTheProgramAndIsNamed) {
  ExpectStops({.before_exec =
                   [] {
                     if (unshare(CLONE_NEWNS) != 0 ||
                         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
                         mount("proc", "/proc", "proc", 0, "subset=pid") != 0)
                       _exit(1);
                   }},
              "ProcSubset=all");
}

// As under systemd's RestrictSUIDSGID, which DynamicUser implies.
TEST_P(Startup, DevicesAndNewFoldersOpenWhereOpenat2IsRefused) {
  const HostChange later("true", "rm -r /later");
  const Outcome outcome = RunAround(
      {.mode = Mode::kRun,
       .user = GetParam(),
       .before_exec = [] { BreakSyscall(SYS_openat2, ENOSYS); }},
      "", [] { Shell("mkdir -p /later/on; echo samples >/later/on/input"); },
      "cat /later/on/input; ibv_devinfo -d rxe0");
  EXPECT_THAT(outcome.out, testing::AllOf(HasSubstr("samples"), HasSubstr("PORT_ACTIVE")))
      << outcome;
  EXPECT_EQ(outcome.err, "");
}

TEST_P(Startup, AcceptRunsWithoutLandlockAndStillVets) {
  Inside({.policy = "accept = ['hidden_nodes']\nrdma.remote_access = []",
          .before_exec = [] { BreakSyscall(SYS_landlock_create_ruleset, ENOSYS); }},
         [] {
           Loopback pair;
           EXPECT_EQ(pair.RoundTrip("works"), "works");
           EXPECT_EQ(ErrorOf(ibv_reg_mr(pair.pd, &pair.inbox, 8, IBV_ACCESS_REMOTE_READ)), EACCES);
           EXPECT_GE(syscall(SYS_openat, AT_FDCWD, kNode0, O_RDWR), 0) << "what was given up";
         });
}

TEST_P(Startup, ALibraryWithoutItsCommandStopsTheProgram) {
  const Scratch alone;
  std::filesystem::copy(Built("librdmashim.so"), alone.path());
  const Outcome outcome = Execute({.argv = {"echo", "it ran"},
                                   .mode = Mode::kNative,
                                   .user = GetParam(),
                                   .env = {"LD_PRELOAD=" + alone.path() + "/librdmashim.so"}});
  EXPECT_EQ(outcome.status, 125);
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("cannot start the broker")));
}

TEST_P(Startup, TheBareLibraryNameWorksFromAnInstalledTree) {
  const Scratch prefix;
  Shell("cd " + prefix.path() + "; mkdir -m 755 bin lib; cp " + Built("rdmashim") + " bin; cp " +
        Built("librdmashim.so") + " lib");
  const std::vector<std::string> check = {"grep", "-c", "^Seccomp:.2", "/proc/self/status"};
  EXPECT_EQ(
      Execute({.argv = check,
               .mode = Mode::kNative,
               .user = GetParam(),
               .env = {"LD_LIBRARY_PATH=" + prefix.path() + "/lib", "LD_PRELOAD=librdmashim.so"}})
          .out,
      "1\n");
  EXPECT_THAT(Execute({.argv = {prefix.path() + "/bin/rdmashim", "run", "ibv_devinfo"},
                       .mode = Mode::kNative,
                       .user = GetParam()})
                  .out,
              HasSubstr("PORT_ACTIVE"));
}

// Libraries such as OpenBLAS start threads from their constructors.
TEST_P(Startup, OtherLibrariesConstructorsRunConfined) {
  for (const std::string& order : {Built("librdmashim.so") + ":" + Built("libearly_thread.so"),
                                   Built("libearly_thread.so") + ":" + Built("librdmashim.so")}) {
    const auto run = [&](const std::string& preload) {
      return Execute({.argv = {"true"},
                      .mode = Mode::kNative,
                      .user = GetParam(),
                      .env = {"LD_PRELOAD=" + preload}})
          .out;
    };
    EXPECT_EQ(run(Built("libearly_thread.so")), "opened\n");
    EXPECT_EQ(run(order), "refused\n");
  }
}

TEST_P(Startup, LoadingTheLibraryIntoAThreadedProcessStopsIt) {
  const std::string script =
      "import ctypes, threading, time\n"
      "threading.Thread(target=time.sleep, args=[60], daemon=True).start()\n"
      "ctypes.CDLL('" +
      Built("librdmashim.so") + "')";
  const Outcome outcome = Execute(
      {.argv = {"/usr/bin/python3", "-c", script}, .mode = Mode::kNative, .user = GetParam()});
  EXPECT_EQ(outcome.status, 125);
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("already has 2 threads")));
}

TEST_P(Startup, RunExitsAsItsCommandDid) {
  const auto status = [](const std::vector<std::string>& argv) {
    return Execute({.argv = argv, .mode = Mode::kRun, .user = GetParam()}).status;
  };
  EXPECT_EQ(status({"sh", "-c", "exit 7"}), 7);
  EXPECT_EQ(status({"sh", "-c", "kill -TERM $$"}), 128 + SIGTERM);
  EXPECT_EQ(status({"/etc/passwd"}), 126);
  EXPECT_EQ(status({"no-such-command"}), 127);
  EXPECT_EQ(status({}), 125);
}

TEST_P(Startup, RunConfinesAStaticProgram) {
  Launch launch = {.argv = {"busybox", "sh", "-c", std::string("exec 3<>") + kNode0},
                   .user = GetParam()};
  launch.mode = Mode::kNative;
  EXPECT_EQ(Execute(launch).status, 0);
  launch.mode = Mode::kRun;
  EXPECT_THAT(Execute(launch).err, HasSubstr("Permission denied"));
}

TEST_P(Startup, ANestedSandboxJoinsUnlessItNamesAnotherPolicy) {
  const auto nested = [](const std::string& script) {
    return Execute(
        {.argv = {"sh", "-c", script}, .user = GetParam(), .policy = "rdma.devices = ['rxe1']"});
  };
  const std::string run = Built("rdmashim") + " run ";
  for (const std::string& joins :
       {run + "ibv_devices", std::string("env -u RDMASHIM_POLICY ibv_devices"),
        std::string("cp policy.toml same; RDMASHIM_POLICY=same ibv_devices"),
        std::string("rm -f policy.toml; ibv_devices")}) {
    const Outcome outcome = nested(joins);
    EXPECT_THAT(outcome.out, testing::AllOf(HasSubstr("rxe1"), Not(HasSubstr("rxe0"))))
        << joins << outcome;
  }
  for (const std::string& stops :
       {std::string("echo >other; RDMASHIM_POLICY=other ibv_devices"),
        run + "--policy missing ibv_devices", run + "--device rxe0 ibv_devices"}) {
    const Outcome outcome = nested(stops);
    EXPECT_EQ(outcome.status, 125) << stops;
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("already in a sandbox")));
  }
}

TEST_P(Startup, ClosedStandardStreamsDoNoHarm) {
  const auto close_all = [] {
    for (const int fd : {0, 1, 2}) close(fd);
  };
  for (const Mode mode : {Mode::kPreload, Mode::kRun}) {
    EXPECT_EQ(Execute({.argv = {"sh", "-c", "ibv_devinfo >/dev/null"},
                       .mode = mode,
                       .user = GetParam(),
                       .before_exec = close_all})
                  .status,
              0);
  }
}

TEST_P(Startup, OrdinaryFilesWorkAsBefore) {
  NativeAndConfined("", [](bool /*confined*/) {
    std::filesystem::create_directories("one/two");
    std::ofstream("one/file") << "text";
    EXPECT_EQ(ErrorOf(rename("one/file", "one/two/file")), 0);
    EXPECT_EQ(ErrorOf(link("one/two/file", "file")), 0);
    for (const char* path : {"/dev/null", "/dev/urandom", "/dev/ptmx", "/dev/shm/rdmashim-test"}) {
      EXPECT_EQ(ErrorOf(open(path, O_RDWR | O_CREAT, 0600)), 0) << path;
    }
    unlink("/dev/shm/rdmashim-test");
    EXPECT_EQ(ErrorOf(open("/etc/shadow", O_RDWR)), IsRoot() ? 0 : EACCES);
  });
}

// Landlock has no rule for what appears in / later, so the broker opens it.
TEST_P(RootStartup, NewFilesInTheRootFolderWork) {
  NativeAndConfined("", [](bool confined) {
    const int fd = open("/late", O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
    EXPECT_EQ(fd, 3);
    EXPECT_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
    EXPECT_EQ(write(fd, "one", 3), 3);
    std::ofstream("/late", std::ios::app) << "two";
    EXPECT_EQ(ReadFile("/late"), "onetwo");
    std::filesystem::create_directories("/later/on");
    std::filesystem::current_path("/later");
    std::ofstream("on/file") << "deep";
    EXPECT_EQ(ReadFile("/later/on/file"), "deep");
    EXPECT_EQ(ErrorOf(syscall(SYS_openat, AT_FDCWD, "/late", O_RDONLY)), confined ? EACCES : 0);

    InChild([] {
      ASSERT_EQ(setuid(kNobody), 0);
      EXPECT_EQ(ErrorOf(open("/late", O_RDONLY)), EACCES);
      EXPECT_EQ(ReadFile("/later/on/file"), "deep");
    });
    std::filesystem::remove("/late");
    std::filesystem::remove_all("/later");
  });
}

TEST_P(RootStartup, TheBrokerOpensNothingButLateRegularFiles) {
  Confined("", [] {
    const auto ask = [](const std::string& path) {
      const uint64_t selector = protocol::Selector{.op = protocol::Op::kOpenFile}.Pack();
      const long located = syscall(SYS_openat, AT_FDCWD, path.c_str(), O_PATH | O_NOFOLLOW);
      EXPECT_GE(located, 0) << path;
      return ErrorOf(syscall(SYS_ioctl, located, protocol::kCallRequest, O_RDONLY, selector, 0, 0));
    };
    syscall(SYS_mkdirat, AT_FDCWD, "/late", 0755);  // libc's would get a folder that has a rule
    std::ofstream("/late/file") << "text";
    std::filesystem::create_symlink(kNode0, "/late/link");
    mkfifo("/late/fifo", 0600);
    EXPECT_EQ(ask("/late/file"), 0);
    for (const std::string& path :
         std::vector<std::string>{"/late", "/late/link", "/late/fifo", kNode0, "/etc/passwd",
                                  "/proc/" + std::to_string(OwnBroker()) + "/mem"}) {
      EXPECT_EQ(ask(path), EACCES) << path;
    }
    std::filesystem::remove_all("/late");
  });
}

TEST_P(Startup, AProgramThatHidesItsMapsIsServedOrToldWhyNot) {
  const Outcome outcome = Confined("", [] {
    ibv_context* context = OpenDevice();
    prctl(PR_SET_DUMPABLE, 0);
    EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)), 0);
    // The broker remembers the maps for as long as the thread that has shown them lives.
    ASSERT_TRUE(Eventually([] { return StatusField("Threads") == 1; }));
    BreakSyscall(SYS_clone, EPERM);
    EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)), IsRoot() ? 0 : EACCES);
  });
  EXPECT_EQ(absl::StrContains(outcome.err, "keep it dumpable"), !IsRoot());
}

}  // namespace
}  // namespace rdmashim::test
