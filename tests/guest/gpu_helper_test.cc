// Where gpu.strict's helper runs, and what a program can do to it.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>

#include <fstream>
#include <thread>

#include "tests/guest/bundle.h"
#include "tests/guest/outside.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

RDMASHIM_GUEST_SUITE(GpuHelper);
RDMASHIM_ROOT_SUITE(GpuHelperRoot);

constexpr const char* kWithHelper = "gpu.strict = true\n";
constexpr uint32_t kVideoMemory = 0x40;
constexpr uint32_t kGetMemoryLimits = 0x3d0e;  // the stand-in answers with the cgroup's depth

// Two cgroups that any user may move between.
HostChange DelegatedCgroups() {
  return {"cd /sys/fs/cgroup; mkdir -p gpu/a gpu/b; chmod 666 gpu/cgroup.procs gpu/?/cgroup.procs",
          "cd /sys/fs/cgroup; until grep -q 'populated 0' gpu/cgroup.events; do sleep 0.1; done; "
          "rmdir gpu/a gpu/b gpu"};
}

TEST_P(GpuHelperRoot, GpuMemoryIsChargedToTheCgroupThatItsCallerIsInNow) {
  const StandIns hardware("615.71.09");
  const HostChange cgroups = DelegatedCgroups();
  NativeAndConfined(kWithHelper, [](bool confined) {
    const GpuClient gpu;
    uint32_t handle = 0;
    for (const std::string cgroup : {"/gpu/a", "/gpu/b"}) {
      std::ofstream("/sys/fs/cgroup" + cgroup + "/cgroup.procs") << 0;
      EXPECT_EQ(gpu.Alloc(kVideoMemory, ++handle, 4096), 0);
      EXPECT_EQ(FindGpuObject(handle).cgroup, cgroup);
      EXPECT_EQ(FindGpuObject(handle).maker != getpid(), confined);
    }
    EXPECT_EQ(ReadFile("/sys/fs/cgroup/gpu/a/cgroup.procs"), "");

    const UniqueFd parent(open("/sys/fs/cgroup/gpu", O_RDONLY | O_DIRECTORY));
    for (const auto& [fd, depth] : {std::pair(-1, 2), std::pair(parent.get(), 1)}) {
      std::array<int, 2> limits = {fd, 0};
      EXPECT_EQ(gpu.Control(kGetMemoryLimits, limits.data(), sizeof limits), 0);
      EXPECT_THAT(limits, testing::ElementsAre(fd, depth));
    }
    EXPECT_EQ(gpu.Control(0x3d0d), confined ? nvidia::kNotSupported : 0) << "it sets the limits";
  });
}

TEST(GpuHelperOfAUser, ACallIsRefusedWhereTheHelperCannotFollow) {
  const StandIns hardware;
  const HostChange cgroups = DelegatedCgroups();
  const Scratch folder;
  const std::string program = folder.Write("allocate.py", R"(
import fcntl, os, struct
control = os.open("/dev/nvidiactl", os.O_RDWR)
def allocate(*words):
    return struct.unpack("8I", fcntl.ioctl(control, 0xc020462b, struct.pack("4I16x", *words)))
client = allocate(0, 0, 0, 0x41)[2]
print("status", allocate(client, client, 1, 0x2080)[7]))");
  // The broker starts in the root cgroup, out of which only root may move a process.
  const auto after_root_moves_it = [&](const std::string& policy) {
    return RunAround(
        {.user = User::kNobody, .policy = policy}, "echo $$ >" + folder.path() + "/pid",
        [&] { Shell("cat " + folder.path() + "/pid >/sys/fs/cgroup/gpu/a/cgroup.procs"); },
        "python3 -S " + program);
  };
  EXPECT_THAT(after_root_moves_it("").out, testing::HasSubstr("status 0"));
  const Outcome outcome = after_root_moves_it(kWithHelper);
  EXPECT_THAT(outcome.err, testing::HasSubstr("Input/output error"));
  EXPECT_THAT(outcome.Messages(),
              testing::ElementsAre(testing::ContainsRegex(
                  "limit on GPU memory .*gpu/a: Permission denied.*inside that cgroup")));
}

TEST_P(GpuHelper, AProgramCannotTraceItAndGetsAnotherIfItIsKilled) {
  const StandIns hardware;
  Confined(kWithHelper, [] {
    const GpuClient gpu;
    EXPECT_EQ(gpu.Alloc(kVideoMemory, 1, 4096), 0);
    const pid_t helper = FindGpuObject(1).maker;
    const std::string folder = "/proc/" + std::to_string(helper);
    EXPECT_EQ(ErrorOf(ptrace(PTRACE_SEIZE, helper, 0, 0)), EPERM);
    EXPECT_EQ(ErrorOf(open((folder + "/mem").c_str(), O_RDWR)), EACCES);
    ASSERT_EQ(kill(helper, SIGKILL), 0);
    while (ReadFile(folder + "/status").find("(zombie)") == std::string::npos) usleep(1000);
    EXPECT_EQ(gpu.Alloc(kVideoMemory, 2, 4096), 0);
  });
}

TEST_P(GpuHelperRoot, OneThatIsFrozenDoesNotHoldUpACut) {
  const StandIns hardware;
  const Outside outside;
  Confined(kWithHelper, [] {
    const GpuClient gpu;
    EXPECT_EQ(gpu.Alloc(kVideoMemory, 1, 4096), 0);
    const pid_t helper = FindGpuObject(1).maker;
    ASSERT_EQ(kill(helper, SIGSTOP), 0);
    const std::jthread caller([&] { EXPECT_EQ(gpu.Control(0x20808001), 0); });
    const Outcome cut = Outside::Rdmashim({"cut", Outside::Self()});
    EXPECT_EQ(cut.status, 0) << cut;
    EXPECT_EQ(GpuCallsWith(0x20808001), 0);
    kill(helper, SIGCONT);
  });
}

TEST_P(GpuHelperRoot, TheBrokerIsNotTheLastToCloseAFileThatItLends) {
  const StandIns hardware;
  Confined(kWithHelper, [] {
    const GpuClient gpu;
    EXPECT_EQ(gpu.Alloc(kVideoMemory, 1, 4096), 0);
    const pid_t helper = FindGpuObject(1).maker;
    const long served = GpuRequestsServed();
    std::jthread caller([&] { EXPECT_EQ(gpu.Control(0x20808f03), 0) << "it takes a while"; });
    while (GpuRequestsServed() == served) usleep(1000);
    close(gpu.control);
    caller.join();
    EXPECT_EQ(std::stoi(ReadFile("/sys/module/standin_gpu/parameters/last_closer")), helper);
  });
}

TEST_P(GpuHelperRoot, AContainerPaysForItsGpuMemoryAndStillEnds) {
  const StandIns hardware;
  const SiteFile ceiling("policy.toml", kWithHelper);
  const std::string traces = Traces();
  for (const char* runtime : {"runc", "crun"}) {
    Bundle bundle(runtime, {kGpu0, "/dev/nvidiactl"}, R"x(exec python3 -Sc "
import fcntl, os, signal, struct
control = os.open('/dev/nvidiactl', os.O_RDWR)
def allocate(*words):
    return struct.unpack('8I', fcntl.ioctl(control, 0xc020462b, struct.pack('4I16x', *words)))
client = allocate(0, 0, 0, 0x41)[2]
allocate(client, client, 1, 0x2080)
signal.pause()")x");
    bundle.spec["linux"]["cgroupsPath"] = "/gpu-container";
    const pid_t first = bundle.Start();
    Shell("until grep -q . /proc/driver/nvidia/objects; do sleep 0.1; done");
    const GpuObject object = FindGpuObject(1);
    EXPECT_EQ(object.cgroup, "/gpu-container") << runtime;
    EXPECT_NE(object.maker, first);
    EXPECT_EQ(Execute(bundle.Command({"delete", "--force", bundle.id})).status, 0);
    EXPECT_EQ(ErrorOf(access("/sys/fs/cgroup/gpu-container", F_OK)), ENOENT);
  }
  EXPECT_TRUE(Eventually([&] { return Traces() == traces; })) << Traces();
}

}  // namespace
}  // namespace rdmashim::test
