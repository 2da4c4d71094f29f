// Guarding a few nodes must not cost a job its own files: later mounts, and new folders in /.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/syscall.h>

#include <csignal>
#include <filesystem>

#include "base/files.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"

namespace rdmashim::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

RDMASHIM_ROOT_SUITE(OwnFiles);

// Each of these makes or opens its files in another way.
constexpr const char* kUsesFiles =
    "cat input; echo result >output; sed -i s/result/edited/ output; chmod 444 output; "
    "cp output copy; cat copy";

TEST_P(OwnFiles, AFileSystemThatIsMountedLaterCanBeReadAndWritten) {
  const HostChange folder("mkdir /data", "rmdir /data");
  const auto mount = [] {
    Shell("mount -t tmpfs data /data; cd /data; echo samples >input; cp /bin/true tool");
  };
  for (const Mode mode : {Mode::kNative, Mode::kRun}) {
    const Outcome outcome = RunAround(
        {.mode = mode, .user = User::kNobody}, "", mount,
        std::string("cd /data; ") + kUsesFiles + "; ./tool && echo ran; mkfifo pipe; true 3<>pipe");
    Shell("umount /data");
    if (mode == Mode::kNative) {
      EXPECT_EQ(outcome.out, "samples\nedited\nran\n") << outcome;
      continue;
    }
    EXPECT_EQ(outcome.out, "samples\nedited\n") << outcome;
    EXPECT_THAT(outcome.Messages(),
                ElementsAre(HasSubstr("cannot run or load ./tool: /data appeared or was mounted"),
                            HasSubstr("open(path=/data/pipe): /data appeared or was mounted")));
  }
}

TEST_P(OwnFiles, AFileSystemThatIsMountedAgainCanBeReadAndWritten) {
  const std::string mount = "mount -t tmpfs data /data; echo samples >/data/input";
  const HostChange folder("mkdir /data; " + mount, "umount /data; rmdir /data");
  const std::string numbers = Shell("stat -c %d:%i /data");
  const Outcome outcome = RunAround(
      {.mode = Mode::kRun}, "", [&] { Shell("umount /data; " + mount); },
      std::string("cd /data; ") + kUsesFiles);
  EXPECT_EQ(outcome.out + outcome.err, "samples\nedited\n");
  EXPECT_EQ(Shell("stat -c %d:%i /data"), numbers) << "as a disk would have";
}

TEST_P(OwnFiles, ALaterMountOfProcOrSysOrDevGivesNothingAway) {
  const HostChange folders("mkdir /p /s /d", "rmdir /p /s /d");
  const auto mount = [] {
    Shell("mount -t proc p /p; mount -t sysfs s /s; mount -t devtmpfs d /d");
  };
  for (const Mode mode : {Mode::kNative, Mode::kRun}) {
    const Outcome outcome = RunAround(
        {.mode = mode}, "", mount,
        "true 3<>/p/self/mem && echo memory; true 3>/s/class/infiniband/rxe0/node_desc && echo sys;"
        "busybox sh -c 'true 3<>/d/infiniband/uverbs0' && echo node");
    Shell("umount /p /s /d");
    EXPECT_EQ(outcome.out, mode == Mode::kNative ? "memory\nsys\nnode\n" : "") << outcome;
  }
}

// With the real automount daemon. /direct has autofs itself below it, and /indirect/tools above.
TEST_P(OwnFiles, AutomountsComeExpireAndComeAgain) {
  const Scratch maps;
  Shell("cd " + maps.path() +
        "; mkdir store; cp /bin/true store/tool; chmod -R a+rwX store;"
        "echo /direct -fstype=bind :$PWD/store >direct; echo tools -fstype=bind :$PWD/store "
        ">indirect;"
        "printf '/- %s/direct\\n/indirect %s/indirect\\n' $PWD $PWD >master; chmod 644 *direct "
        "master");
  // It takes its own process group's accesses for its own.
  Child daemon(
      {.argv = {"automount", "--foreground", "--dont-check-daemon", maps.path() + "/master"},
       .mode = Mode::kNative,
       .before_exec = [] { setsid(); }});
  const auto mounts = [](const std::string& point) {
    const std::string table = ReadFile("/proc/self/mounts");
    size_t count = 0;
    for (size_t at = 0; (at = table.find(" " + point + " ", at + 1)) != std::string::npos;) ++count;
    return count;
  };
  const auto expire = [&](const std::string& point, size_t left) {
    EXPECT_TRUE(Eventually([&] {
      kill(daemon.pid(), SIGUSR1);
      usleep(100'000);
      return mounts(point) == left;
    })) << point;
  };
  ASSERT_TRUE(Eventually([&] { return mounts("/direct") == 1 && mounts("/indirect") == 1; }));

  const std::string use =
      "for at in /direct /indirect/tools; do $at/tool && busybox touch $at/made && "
      "busybox cat $at/made && echo ran; done";
  const Outcome outcome = RunAround(
      {.mode = Mode::kRun, .user = User::kNobody}, use, [&] { expire("/indirect/tools", 0); }, use);
  EXPECT_EQ(outcome.out + outcome.err, "ran\nran\n");
  expire("/direct", 1);     // once the sandbox has gone
  if (Rounds(0, 1) != 0) {  // a server that is down costs ten seconds
    kill(daemon.pid(), SIGSTOP);
    const Outcome waited = Execute({.argv = {"echo", "ran"}, .mode = Mode::kRun});
    kill(daemon.pid(), SIGCONT);
    EXPECT_EQ(waited.out, "ran\n");
    EXPECT_THAT(waited.Messages(), ElementsAre(HasSubstr("/direct does not answer")));
    EXPECT_TRUE(Eventually([&] { return mounts("/direct") == 2; }));
    expire("/direct", 1);
  }
  kill(daemon.pid(), SIGTERM);
  daemon.Wait();
  Shell("rm -df /direct /indirect");
}

TEST_P(OwnFiles, ANewFolderInTheRootIsLikeAnyOtherAndNothingElseIsLeft) {
  const std::string script =
      "umask 027; t=$(mktemp -d /made.XXXXXX); mkdir -p $t.2/in; stat -c '%a %U %h' $t.2 $t;"
      "for at in $t.2/in $t; do cd $at; cp /bin/true tool; ./tool; mkfifo pipe; true 3<>pipe;"
      "busybox sh -c 'echo static >file; busybox cat file'; done; rm -r $t.2 $t";
  const std::string list = "ls -A / /tmp /var/tmp | grep -v ^rdmashim-test-";  // the shell's own
  const std::string listing = Shell(list + R"( | grep -v '^\.rdmashim-')");
  for (const Mode mode : {Mode::kNative, Mode::kPreload, Mode::kRun}) {
    const Outcome outcome = Execute({.argv = {"sh", "-ec", script}, .mode = mode});
    EXPECT_EQ(outcome.out + outcome.err, "750 root 3\n700 root 2\nstatic\nstatic\n");
  }
  EXPECT_TRUE(Eventually([&] { return Shell(list) == listing; }));
}

TEST_P(OwnFiles, TheNextSandboxRemovesWhatAKilledBrokerLeft) {
  const auto spares = [] { return Shell("ls -A /var/tmp | grep -c ^.rdmashim- || true"); };
  Confined("", [] {
    StopOwnBroker();  // its parent would remove them
    kill(OwnBroker(), SIGKILL);
  });
  ASSERT_TRUE(Eventually([] { return FindBroker("") == 0; }));
  EXPECT_EQ(spares(), "1\n");
  Execute({.argv = {"true"}});
  EXPECT_TRUE(Eventually([&] { return spares() == "0\n"; }));
}

TEST_P(OwnFiles, DoctorWarnsOfAMountThatIsYetToCome) {
  const HostChange table(
      "touch /etc/fstab; cp /etc/fstab /tmp/fstab; printf '%s\\n' 'nas:/x /scratch/ nfs noauto' "
      "'nas:/y /mnt/deep nfs noauto' 'proc /proc proc defaults' >/etc/fstab",
      "mv /tmp/fstab /etc");
  EXPECT_THAT(Rdmashim({"doctor"}).out, testing::ContainsRegex("warn +mounts .* from /scratch if"));
}

}  // namespace
}  // namespace rdmashim::test
