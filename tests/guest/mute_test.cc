// What the filter, Landlock, no_new_privs or a dropped capability refuses gets one line.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include <csignal>

#include "protocol/window.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_USER_SUITE(Explained);
RDMASHIM_ROOT_SUITE(RootExplained);

struct Attempted {
  const char* line;
  int error;
  std::function<long()> call;
};

// Each is made in a process of its own, and confined a dozen times.
void MakeAttempts(const std::vector<Attempted>& attempts, bool confined) {
  for (const Attempted& attempt : attempts) {
    InChild([&] {
      for (int i = 0; i < (confined ? 12 : 1); ++i)
        EXPECT_EQ(ErrorOf(attempt.call()), confined ? attempt.error : 0) << attempt.line;
    });
  }
}

void ExpectLineForEach(const Outcome& outcome, const std::vector<Attempted>& attempts) {
  std::vector<testing::Matcher<std::string>> lines;
  lines.reserve(attempts.size());
  for (const Attempted& attempt : attempts) lines.emplace_back(HasSubstr(attempt.line));
  EXPECT_THAT(outcome.Messages(), testing::ElementsAreArray(lines));
}

long SetUpRing(unsigned entries) {
  io_uring_params parameters{};
  return syscall(SYS_io_uring_setup, entries, &parameters);
}

long InstallOwnListener() {
  sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  const sock_fprog program = {1, &allow};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
}

std::vector<Attempted> FilteredAttempts() {
  constexpr uintptr_t kBase = protocol::kWindowBase;
  constexpr int kFixed = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  return {
#if defined(__x86_64__)
    {"refused 32-bit system call()", ENOSYS,
     [] {
       constexpr int kGetpid32 = 20;
       int result = 0;
       asm volatile("int $0x80" : "=a"(result) : "a"(kGetpid32) : "r8", "r9", "r10", "r11");
       errno = -result;
       return result;
     }},
        {"use a 64-bit build", ENOSYS, [] { return syscall(0x40000000 | SYS_getpid); }},
#endif
        {"refused seccomp()", EPERM, InstallOwnListener},
        {"netlink_view", ENOSYS, [] { return SetUpRing(32); }},
        {"refused munmap()", EPERM, [] { return munmap(At(kBase), 4096); }},
        {"refused mmap()", EPERM, [] { return syscall(SYS_mmap, kBase, 4096, 0, kFixed, -1, 0); }},
        {"refused brk()", EPERM, [] { return syscall(SYS_brk, kBase); }},
  };
}

TEST_P(Explained, WhatTheFilterRefuses) {
  const auto body = [](bool confined) { MakeAttempts(FilteredAttempts(), confined); };
  ExpectLineForEach(NativeAndConfined("", body), FilteredAttempts());
}

TEST_P(Explained, WhatTheFilterRefusesStaysRefusedWithoutTheBroker) {
  Confined("", [] {
    kill(OwnBroker(), SIGKILL);
    ASSERT_TRUE(Eventually([] { return ErrorOf(munmap(nullptr, 4096)) == ENOSYS; }));
    for (const Attempted& attempt : FilteredAttempts())
      EXPECT_EQ(ErrorOf(attempt.call()), ENOSYS) << attempt.line;
  });
}

TEST_P(Explained, ChangingTheLimitThatLabelsAProcess) {
  const Outcome outcome = NativeAndConfined("", [](bool confined) {
    const uint64_t handled = LANDLOCK_ACCESS_FS_MAKE_FIFO;
    const long ruleset = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    ASSERT_EQ(syscall(SYS_landlock_restrict_self, ruleset, 0), 0);
    const rlimit none{};
    EXPECT_EQ(ErrorOf(setrlimit(RLIMIT_LOCKS, &none)), confined ? EPERM : 0);
  });
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("leave that limit alone")));
}

TEST_P(Explained, NothingIsSaidOfAProbeOrOfWhatFailsNatively) {
  const Outcome outcome = Confined("", [] {
    EXPECT_EQ(ErrorOf(munmap(nullptr, 4096)), EPERM);
    for (const unsigned entries : {1U, 2U, 64U, 256U})
      EXPECT_EQ(ErrorOf(SetUpRing(entries)), ENOSYS);
    EXPECT_EQ(ErrorOf(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                              SECCOMP_FILTER_FLAG_NEW_LISTENER, nullptr)),
              EPERM);
    EXPECT_EQ(ErrorOf(unshare(CLONE_NEWNET)), EPERM);
    EXPECT_EQ(ErrorOf(mount("none", "/tmp", "tmpfs", 0, nullptr)), EPERM);
    EXPECT_NE(ErrorOf(mknod("node", S_IFCHR, makedev(1, 3))), 0);
    EXPECT_EQ(ErrorOf(open("/sys/class/infiniband/rxe0/node_desc", O_WRONLY)), EACCES);
    EXPECT_EQ(ErrorOf(open("/proc/1/mem", O_RDONLY)), EACCES);
  });
  EXPECT_THAT(outcome.Messages(), IsEmpty());
}

TEST_P(RootExplained, WhatLandlockOrADroppedCapabilityRefuses) {
  const std::vector<Attempted> attempts = {
      {"refused unshare()", EPERM, [] { return unshare(CLONE_NEWNET); }},
      {"refused setns()", EPERM, [] { return setns(open("/proc/self/ns/net", O_RDONLY), 0); }},
      {"refused mount()", EPERM,
       [] {
         syscall(SYS_unshare, CLONE_NEWNS);
         return mount(nullptr, "/", nullptr, MS_PRIVATE, nullptr);
       }},
      {"refused mknod(node)", EACCES, [] { return mknod("node", S_IFCHR, makedev(1, 3)); }},
      {"refused setxattr()", EPERM, [] { return setxattr(".", "trusted.x", "", 0, 0); }},
      {"cannot write to /sys", EACCES,
       [] { return open("/sys/class/infiniband/rxe0/node_desc", O_WRONLY); }},
      {"refused open(/proc/1/ns/net)", EACCES, [] { return open("/proc/1/ns/net", O_RDONLY); }},
      {"refused ptrace()", EPERM, [] { return ptrace(PTRACE_SEIZE, 1, nullptr, nullptr); }},
  };
  const Outcome outcome = NativeAndConfined("", [&](bool confined) {
    MakeAttempts(attempts, confined);
    InChild([] { EXPECT_EQ(ErrorOf(chroot(".")), 0); });
  });
  ExpectLineForEach(outcome, attempts);
}

TEST_P(Explained, AMountInAUserNamespaceAndASetuidProgram) {
  const Scratch folder;
  const std::string program = folder.path() + "/head";
  Shell("cp /usr/bin/head " + program + "; chmod u+s " + program);
  for (const auto& [words, line] : std::to_array<std::pair<Words, const char*>>({
           {{"unshare", "-Urm", "true"}, "refused mount()"},
           {{program, "-c0", "/etc/shadow"}, "ran without its setuid bit"},
       })) {
    EXPECT_EQ(Execute({.argv = words, .mode = Mode::kNative, .user = GetParam()}).status, 0)
        << line;
    const Outcome outcome = Execute({.argv = words, .mode = Mode::kRun, .user = GetParam()});
    EXPECT_NE(outcome.status, 0);
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr(line)));
  }
  EXPECT_THAT(
      Execute({.argv = {program, "-c0", "/etc/passwd"}, .mode = Mode::kRun, .user = GetParam()})
          .err,
      IsEmpty());
}

// It lacks CAP_SYS_ADMIN without rdmashim too.
TEST_P(RootExplained, InAContainerOnlyWhatTheFilterRefuses) {
  Bundle bundle("crun", {kNode0},
                "{ unshare -n true; python3 -Sc 'import ctypes; "
                "ctypes.CDLL(None).munmap(65536, 4096)'; } 2>&1 | cat >&2");
  EXPECT_THAT(bundle.Run().Messages(), ElementsAre(HasSubstr("refused munmap()")));
}

}  // namespace
}  // namespace rdmashim::test
