// The NVIDIA nodes and their ioctls, on the stand-in.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/files.h"
#include "tests/guest/records.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using nvidia::EscapeRequest;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

RDMASHIM_GUEST_SUITE(GpuNodes);
RDMASHIM_ROOT_SUITE(GpuNodesRoot);

long Raw(int fd, uint64_t request, void* argument) {
  return syscall(SYS_ioctl, fd, request, argument, 0L, 0L, 0L);
}

// Whether it stats and opens. A node that does neither must not open by system call either.
bool Has(const std::string& path) {
  struct stat status {};
  const bool listed = std::ranges::count(ListFolder(ParentOf(path)), BaseName(path)) != 0;
  EXPECT_EQ(ErrorOf(stat(path.c_str(), &status)), listed ? 0 : ENOENT) << path;
  const UniqueFd file(open(path.c_str(), O_RDONLY));
  EXPECT_EQ(ErrorOf(file.get()), listed ? 0 : ENOENT) << path;
  if (!listed && path.starts_with("/dev")) {
    EXPECT_EQ(ErrorOf(syscall(SYS_openat, AT_FDCWD, path.c_str(), O_RDWR)), EACCES) << path;
  }
  return listed;
}

TEST_P(GpuNodes, OnlyTheGrantedGpuAndWhatGoesWithItExist) {
  const StandIns hardware;
  for (const char* gpu : {"0", "'GPU-00000000-0000-0000-0000-000000000000'", "'04:00.0'"}) {
    NativeAndConfined(
        std::string("[gpu]\nimex_channels = 1\ncapabilities = 'compute'\ndevices = ") + gpu,
        [](bool confined) {
          for (const char* path :
               {kGpu0, "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools",
                "/dev/nvidia-nvswitchctl", "/dev/nvidia-caps/nvidia-cap2",
                "/dev/nvidia-caps/nvidia-cap138", "/dev/nvidia-caps-imex-channels/channel1",
                "/proc/driver/nvidia/gpus/0000:04:00.0", "/sys/bus/pci/devices/0000:04:00.0",
                "/sys/bus/pci/devices/0000:05:00.0"}) {
            EXPECT_TRUE(Has(path)) << path;
          }
          for (const char* path :
               {kGpu1, "/dev/nvidia-modeset", "/dev/nvidia-caps/nvidia-cap1",
                "/dev/nvidia-caps/nvidia-cap3", "/dev/nvidia-caps-imex-channels/channel0",
                "/proc/driver/nvidia/gpus/0000:05:00.0"}) {
            EXPECT_EQ(Has(path), !confined) << path;
          }
          const std::string again = "/proc/self/fd/" + std::to_string(open(kGpu0, O_RDWR));
          EXPECT_EQ(ErrorOf(syscall(SYS_openat, AT_FDCWD, again.c_str(), O_RDWR)),
                    confined ? EACCES : 0);
        });
  }
}

TEST_P(GpuNodesRoot, NoOtherMountOrInheritedFdReachesAHiddenGpu) {
  const StandIns hardware;
  const HostChange mounted(std::string("mkdir -p /tmp/jail/dev; touch /tmp/jail/gpu; mount --bind "
                                       "/dev /tmp/jail/dev; mount --bind ") +
                               kGpu1 + " /tmp/jail/gpu",
                           "umount /tmp/jail/dev /tmp/jail/gpu; rm -r /tmp/jail");
  NativeAndConfined(
      "gpu.devices = []",
      [](bool confined) {
        for (const char* path : {"/tmp/jail/gpu", "/tmp/jail/dev/nvidiactl",
                                 "/tmp/jail/dev/nvidia-caps/nvidia-cap1"}) {
          EXPECT_EQ(ErrorOf(syscall(SYS_openat, AT_FDCWD, path, O_RDWR)), confined ? EACCES : 0)
              << path;
        }
        EXPECT_EQ(ErrorOf(fcntl(50, F_GETFD)), confined ? EBADF : 0);
        EXPECT_EQ(
            Has("/dev/nvidiactl") || Has("/dev/gdrdrv") || Has("/sys/bus/pci/devices/0000:05:00.0"),
            !confined);
      },
      {.before_exec = [] { dup2(open(kGpu1, O_RDWR), 50); }});
}

TEST_P(GpuNodes, EachLegacyRouteIsThereOnlyIfItIsOn) {
  const StandIns hardware;
  for (const std::string off : {"peermem", "storage", "gdrcopy"}) {
    // Left out, the other two would go with peermem.
    const std::string kept = off == "peermem" ? "\ngpu.storage = true\ngpu.gdrcopy = true" : "";
    Confined("gpu." + off + " = false" + kept, [&] {
      EXPECT_EQ(access("/sys/module/nvidia_peermem/version", F_OK) == 0, off != "peermem");
      EXPECT_EQ(Has("/proc/driver/nvidia-fs"), off != "storage");
      for (const auto& [path, key] :
           {std::pair("/dev/nvidia-fs0", "storage"), {"/dev/gdrdrv", "gdrcopy"}}) {
        EXPECT_EQ(Has(path), off != key);
        // These serve only the process that opened them.
        EXPECT_EQ(ioctl(open(path, O_RDWR), 0x40047401, nullptr) == 0, off != key);
      }
    });
  }
}

TEST_P(GpuNodesRoot, NodeRepairNeverReachesTheRealNodes) {
  const StandIns hardware;
  const HostChange link("ln -s ../nvidiactl /dev/char/195:255", "rm -f /dev/char/195:255");
  for (const Mode mode : {Mode::kPreload, Mode::kNative}) {
    Inside({.mode = mode}, [&] {
      const bool confined = mode != Mode::kNative;
      EXPECT_THAT(
          ReadFile("/proc/driver/nvidia/params"),
          std::string("ModifyDeviceFiles: ") + (confined ? "0" : "1") + "\nDeviceFileMode: 438\n");
      struct stat status {};
      EXPECT_EQ(chmod("/dev/nvidia-uvm", 0600) + chown("/dev/nvidia-uvm", 1, 1) +
                    fchmodat(AT_FDCWD, "/dev/nvidia-uvm", 0640, 0) +
                    fchownat(AT_FDCWD, "/dev/nvidia-uvm", 2, 2, 0) +
                    stat("/dev/nvidia-uvm", &status),
                0);
      EXPECT_EQ(status.st_mode == (S_IFCHR | 0666) && status.st_uid == 0, confined);
      EXPECT_EQ(ErrorOf(remove("/dev/char/195:255")), confined ? EPERM : 0);
      EXPECT_EQ(ErrorOf(unlink("/dev/nvidiactl")), confined ? EPERM : 0);
      EXPECT_EQ(ErrorOf(mknod("/dev/nvidia7", S_IFCHR, makedev(195, 7))) != 0, confined);
      unlink("/dev/nvidia7");
    });
  }
}

TEST_P(GpuNodes, ControlsAndClassesAreRefusedThroughStatus) {
  const StandIns hardware;
  const Outcome outcome =
      NativeAndConfined("gpu.capabilities = ['compute', 'utility']", [](bool confined) {
        const GpuClient gpu;
        EXPECT_EQ(gpu.Control(0x201) + gpu.Control(0x20808001) + gpu.Alloc(0xcbc0), 0);
        const long served = GpuRequestsServed();
        EXPECT_EQ(gpu.Control(0x20800122),
                  confined ? 0x56 : 0);  // register operations, for profilers
        EXPECT_EQ(gpu.Control(0x50800101), confined ? 0x56 : 0);  // embeds another control
        EXPECT_EQ(gpu.Alloc(0xcb97), confined ? 0x22 : 0);        // 3D
        for (const auto& [number, size, status] :
             {std::tuple(0x27, 56, 10), {0x28, 20, 4}, {0x4a, 184, 5}}) {
          std::array<uint32_t, 46> words = {gpu.client, 0, 19, 0x5080};
          EXPECT_EQ(ioctl(gpu.control, EscapeRequest(number, size), words.data()), 0);
          EXPECT_EQ(words[status] != 0, confined) << number;
        }
        nvidia::Control control = {gpu.client, gpu.client, 0x20800122};
        EXPECT_EQ(ErrorOf(Raw(gpu.control, nvidia::kControlRequest, &control)),
                  confined ? EACCES : 0);
        EXPECT_EQ(GpuRequestsServed() - served, confined ? 0 : 7);
        EXPECT_EQ(ErrorOf(ioctl(gpu.control, nvidia::kControlRequest, nullptr)), EFAULT);
      });
  ASSERT_EQ(outcome.Messages().size(), 7) << outcome;
  EXPECT_THAT(outcome.Messages()[0], AllOf(HasSubstr("NV2080_GPU_EXEC_REG_OPS"),
                                           HasSubstr("does not have \"profiling\"")));
}

TEST_P(GpuNodes, ANumberThatIsOffNeverReachesTheDriver) {
  const StandIns hardware;
  NativeAndConfined("gpu.capabilities = 'compute'", [](bool confined) {
    const GpuClient gpu;
    const int uvm = open("/dev/nvidia-uvm", O_RDWR);
    std::array<char, 256> argument{};
    for (const uint32_t request :
         {EscapeRequest(0x39, 32), EscapeRequest(0x41, 56), EscapeRequest(0x4d, 72)}) {
      EXPECT_EQ(ErrorOf(Raw(gpu.control, request, argument.data())), confined ? EINVAL : 0);
      EXPECT_EQ(ErrorOf(Raw(gpu.control, request ^ 0x8000ff00, argument.data())),
                confined ? EINVAL : 0);
    }
    for (const uint32_t request : {0x30000001, 37, 51, 80}) {
      EXPECT_EQ(Raw(uvm, request, argument.data()), 0);
    }
    for (const uint32_t request : {3, 56, 79, 200}) {
      EXPECT_EQ(ErrorOf(Raw(uvm, request, argument.data())), confined ? ENOSYS : 0) << request;
    }
  });
}

TEST_P(GpuNodes, AnotherDriversIoctlOfTheSameNumberIsRefusedOnlyUnderStrict) {
  const StandIns hardware;
  const auto error = [] {
    nvidia::Control argument;
    return ErrorOf(ioctl(open("/dev/null", O_RDWR), nvidia::kControlRequest, &argument));
  };
  Confined("gpu = {capabilities = 'compute', strict = false}", [&] { EXPECT_EQ(error(), ENOTTY); });
  EXPECT_THAT(Confined("gpu.capabilities = 'compute'", [&] { EXPECT_EQ(error(), EACCES); }).err,
              testing::HasSubstr("set gpu.strict = false"));
}

TEST_P(GpuNodes, RequestsAreReadAlsoWhereYamaKeepsTheBrokerOut) {
  const StandIns hardware;
  const HostChange yama("sysctl -q kernel.yama.ptrace_scope=1",
                        "sysctl -q kernel.yama.ptrace_scope=0");
  Confined("", [] {
    const GpuClient gpu;
    const auto check = [&] {
      EXPECT_EQ(gpu.Control(0x201), 0);
      EXPECT_EQ(gpu.Control(0x50800101), 0x56);
    };
    check();
    InChild(check);
  });
}

TEST_P(GpuNodesRoot, AnUnknownDriverStopsTheProgramUnlessAccepted) {
  const StandIns hardware("630.43.02");
  const Outcome stopped = Execute({.argv = {"echo", "ran"}});
  EXPECT_EQ(stopped.status, 125);
  EXPECT_THAT(stopped.Messages(), ElementsAre(HasSubstr("accept = [\"630.43.02\"]")));
  EXPECT_EQ(Execute({.argv = {"true"}, .policy = "accept = '630.4'"}).status, 125);
  for (const char* policy :
       {"accept = '630.43.02'", "accept = 630", "accept = 'nvidia_driver'", "gpu.devices = []"}) {
    EXPECT_EQ(Execute({.argv = {"echo", "ran"}, .policy = policy}).out, "ran\n") << policy;
  }
}

TEST_P(GpuNodesRoot, AnUncheckedDriversExportOfANewSizeNeverReachesIt) {
  for (const auto& [driver, policy] : {std::pair("620.06", ""), {"630.43.02", "accept = 630"}}) {
    const StandIns hardware(driver);
    const Outcome outcome = NativeAndConfined(policy, [](bool confined) {
      // The stand-in would say EINVAL itself. The filter goes by number alone.
      for (const uint32_t request : {EscapeRequest(0xd9, 2616), EscapeRequest(0xd3, 24)}) {
        EXPECT_EQ(ErrorOf(Raw(open("/dev/null", O_RDWR), request, nullptr)),
                  confined ? EINVAL : ENOTTY);
      }
    });
    if (!IsOuter()) continue;
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("EXPORT_TO_DMABUF_FD(size=2616)"),
                                                HasSubstr("IOCTL_XFER_CMD(size=24)")));
  }
}

TEST_P(GpuNodesRoot, TheCommandsKnowOfGpus) {
  const StandIns hardware;
  EXPECT_EQ(Rdmashim({"run", "--gpu", "1", "--", "sh", "-c", "echo /dev/nvidia?"}).out,
            std::string(kGpu1) + "\n");
  EXPECT_THAT(Rdmashim({"run", "--gpu", "first", "--", "true"}).err,
              HasSubstr("indexes, whole UUIDs"));
  EXPECT_THAT(Rdmashim({"run", "--gpu", "7", "--", "true"}).err, HasSubstr("no GPU matches \"7\""));
  const Json topo = Json::parse(Rdmashim({"topo", "--json"}).out);
  EXPECT_EQ(topo["gpus"][0]["distances"][kStandInNic], "PIX");
  EXPECT_EQ(topo["gpus"][1]["distances"][kStandInNic], "PHB");

  const Scratch folder;
  const std::string report =
      Rdmashim({"check", folder.Write("p.toml", "gpu = {devices = 0, gdrcopy = false}")}).out;
  for (const char* line :
       {"nvidia1 +mediated", "nvidia0 +hidden", "nvidia-fs0 +passed through", "gdrdrv +hidden"}) {
    EXPECT_THAT(report, testing::ContainsRegex(line));
  }
  const std::string lstopo = "lstopo-no-graphics --whole-io";
  // hwloc leaves out devices that are not on PCI, so only the stand-in can show this.
  EXPECT_THAT(Execute({.argv = {"sh", "-c", lstopo}, .policy = "rdma.devices = 'standin0'"}).out,
              AllOf(HasSubstr(kStandInNic), HasSubstr("PCI 03:00.0")));
  EXPECT_THAT(
      Execute({.argv = {"sh", "-c", lstopo}, .policy = "rdma.devices = 'rxe0'"}).out,
      AllOf(HasSubstr("PCI 04:00.0"), Not(HasSubstr(kStandInNic)), Not(HasSubstr("PCI 03:00.0"))));
}

TEST_P(GpuNodesRoot, WhatIsLearntOrLoggedReplays) {
  const StandIns hardware;
  const Scratch folder;
  const std::string learnt = folder.path() + "/learnt.toml";
  const std::vector<std::string> program = {"python3", "-Sc", R"(
import fcntl, os, struct
gpu, control = (os.open(path, os.O_RDWR) for path in ("/dev/nvidia0", "/dev/nvidiactl"))
client = struct.unpack("8I", fcntl.ioctl(control, 0xc020462b, struct.pack("8I", 0, 0, 0, 0x41, 0, 0, 0, 0)))[2]
fcntl.ioctl(control, 0xc0384641, bytes(56))
print(client != 0))"};
  std::vector<std::string> words = {"learn", "-o", learnt, "--"};
  words.insert(words.end(), program.begin(), program.end());
  EXPECT_EQ(Rdmashim(words).out, "True\n");
  EXPECT_THAT(ReadFile(learnt), AllOf(HasSubstr("devices = [1]"),
                                      HasSubstr(R"(capabilities = ["compute", "graphics"])")));
  const Log log;
  const Outcome again = Execute({.argv = program, .policy = log.Keys("all") + ReadFile(learnt)});
  EXPECT_EQ(again.out + again.err, "True\n");
  EXPECT_THAT(log.Read(), Not(IsEmpty()));
  EXPECT_EQ(Rdmashim({"check", learnt, "--against", log.path()}).status, 0);
  EXPECT_THAT(
      Rdmashim({"check", folder.Write("p.toml", "gpu = {devices = 0, capabilities = 'utility'}"),
                "--against", log.path()})
          .out,
      AllOf(HasSubstr("gpu.devices leaves out 1"), HasSubstr("\"graphics\""),
            Not(HasSubstr("\"compute\""))));
}

}  // namespace
}  // namespace rdmashim::test
