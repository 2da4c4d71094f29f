// gpu.strict, on the stand-in.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <bit>
#include <thread>

#include "protocol/gpu_helper.h"
#include "tests/guest/bundle.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using protocol::Op;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_USER_SUITE(GpuStrict);
RDMASHIM_ROOT_SUITE(GpuStrictRoot);
RDMASHIM_USER_SUITE(StrictGpuRaces);

constexpr const char* kStrict = "gpu.strict = true\n";
constexpr uint32_t kDeferredControl = 0x50800101;  // the tables lack these two
constexpr uint32_t kDeferredClass = 0x5080;

// What depends on the calling process, or on pointers and fds in it.
void UseTheDriver() {
  GpuClient gpu;
  std::array<uint32_t, 32> ids{};
  EXPECT_EQ(gpu.Control(0x201, ids.data(), sizeof ids), 0);
  EXPECT_EQ(ids[1], 0x500);
  EXPECT_NE(gpu.Control(0x201, At(0x1000), sizeof ids), 0);

  std::array<uint32_t, 64> classes{};
  struct {
    uint64_t count;
    uint32_t* list;
  } list = {classes.size(), classes.data()};
  EXPECT_EQ(gpu.Control(0x800201, &list, sizeof list), 0);
  EXPECT_EQ(list.list, classes.data());
  EXPECT_EQ(classes.at(list.count - 1), 0xc6c0);

  std::array<int, 2> named = {gpu.gpu, -1};
  EXPECT_EQ(gpu.Control(0x3d08, named.data(), sizeof named), 0);
  EXPECT_THAT(named, ElementsAre(gpu.gpu, 1));
  named[0] = 999;
  EXPECT_EQ(gpu.Control(0x3d08, named.data(), sizeof named), nvidia::kInvalidArgument);

  // A device's parameter is its index, and its node must be open in the caller.
  EXPECT_EQ(gpu.Alloc(0x80, 1, 0), 0);
  EXPECT_EQ(gpu.Alloc(0x80, 1, 0), nvidia::kDuplicateHandle);
  EXPECT_EQ(gpu.Alloc(0x80, 2, 1), nvidia::kInsufficientPermissions);
  EXPECT_EQ(gpu.Alloc(0x40, 3, 1), nvidia::kInvalidArgument);

  // Only the process that made a client can map its memory.
  gpu.Memory(4, 4096)[0] = 'x';
  EXPECT_GE(gpu.ExportWhole(4, 4096), 0);

  // ALLOC_OS_DESCRIPTOR reads the page, as the driver would pin it.
  std::array<uint32_t, 46> heap = {gpu.client, 0, 27};
  const auto address = reinterpret_cast<uintptr_t>(ids.data());
  std::memcpy(&heap[16], &address, sizeof address);
  EXPECT_EQ(ioctl(gpu.control, nvidia::EscapeRequest(0x4a, sizeof heap), heap.data()), 0);
  EXPECT_EQ(heap[5], 0);
  EXPECT_NE(heap[10], 0) << "its handle";
}

TEST_P(GpuStrict, AProgramGetsWhatItWouldNatively) {
  const StandIns hardware;
  EXPECT_THAT(NativeAndConfined(kStrict, [](bool) { UseTheDriver(); }).Messages(), IsEmpty());
  const HostChange yama("sysctl -q kernel.yama.ptrace_scope=1",
                        "sysctl -q kernel.yama.ptrace_scope=0");
  EXPECT_THAT(Confined(kStrict, UseTheDriver).Messages(), IsEmpty());
}

TEST_P(GpuStrict, NoHelperKeepsTheProgramsMemory) {
  const StandIns hardware;
  Confined(kStrict, [] {
    const GpuClient gpu;
    EXPECT_EQ(gpu.Alloc(0x40, 1, 4096), 0);
    EXPECT_EQ(GpuBytesAllocated(), 4096);
    close(gpu.control);
    EXPECT_EQ(GpuBytesAllocated(), 0);
  });
}

TEST_P(GpuStrict, APointerThatNoRowDeclaresReachesNothingThatMatters) {
  const StandIns hardware;
  NativeAndConfined(kStrict, [](bool confined) {
    const pid_t child = fork();
    if (child == 0) {
      const GpuClient gpu;
      std::ignore = gpu.Control(0x20808f01);
      const std::string helpers = Shell("pgrep -x rdmashim-gpu");
      UseTheDriver();
      _exit(HasFailure() || helpers != Shell("pgrep -x rdmashim-gpu") ? 1 : 0);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(status == 0, confined) << status;
  });
}

TEST_P(GpuStrictRoot, TheHelperHasNoPrivilege) {
  const StandIns hardware;
  NativeAndConfined(kStrict, [](bool confined) {
    EXPECT_EQ(GpuClient().Control(0x2080cf02), confined ? nvidia::kInsufficientPermissions : 0);
  });
}

TEST_P(GpuStrictRoot, WhatGoesByTheCallingProcessIsMadeInIt) {
  const StandIns hardware;
  NativeAndConfined(std::string(kStrict) + "gpu.extra_classes = 0xabcd", [](bool /*confined*/) {
    const GpuClient gpu;
    // An address space, a profiler, which needs CAP_PERFMON, and a class that the tables lack.
    for (const uint32_t object_class : {0x90f1, 0xb2cc, 0xabcd}) {
      EXPECT_EQ(gpu.Alloc(object_class, object_class), 0);
      EXPECT_EQ(FindGpuObject(object_class).maker, getpid()) << object_class;
    }
  });
}

TEST_P(GpuStrict, NoHelperOutlivesAnExtraControl) {
  const StandIns hardware;
  Confined(std::string(kStrict) + "gpu.extra_controls = 0x7777", [] {
    const GpuClient gpu;
    for (const uint32_t control : {0x20808001, 0x7777}) {
      EXPECT_EQ(gpu.Alloc(0x2080, control), 0);
      EXPECT_EQ(gpu.Control(control), 0);
      EXPECT_EQ(ErrorOf(kill(FindGpuObject(control).maker, 0)), control == 0x7777 ? ESRCH : 0);
    }
  });
}

TEST_P(GpuStrict, WhatItCannotCopyIsRefusedWithTheReason) {
  const StandIns hardware;
  const Outcome outcome = NativeAndConfined(kStrict, [](bool confined) {
    std::vector<char> large(100'000);
    EXPECT_EQ(GpuClient().Control(0x20808001, large.data(), large.size()),
              confined ? nvidia::kNotSupported : 0);
  });
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("72 KiB")));
}

TEST_P(GpuStrict, AProgramWithoutTheShimGainsNothing) {
  const StandIns hardware;
  Confined(kStrict, [] {
    RawClient raw;
    const int control = raw.Open("/dev/nvidiactl");
    const uint32_t allocate = nvidia::EscapeRequest(0x2b, 32);
    const auto call = [&](Op op, int fd, uint32_t object_class, uint64_t operand) {
      verbs::Store(raw.mail().request, std::array<uint32_t, 8>{0, 0, 0, object_class});
      raw.mail().request_bytes = 32;
      if (op == Op::kGpuCopy) return raw.Call(op, fd, operand);
      return -long{ErrorOf(syscall(SYS_ioctl, fd, allocate, operand,
                                   protocol::Selector{.op = op}.Pack(), raw.session, 0L))};
    };
    const auto copy = std::bit_cast<uint64_t>(protocol::GpuCopy{allocate, -1});
    const auto own = reinterpret_cast<uintptr_t>(raw.mail().request.data());
    const long served = GpuRequestsServed();
    EXPECT_EQ(call(Op::kGpu, control, 0x41, own), -protocol::kAsksForCopy);
    EXPECT_EQ(call(Op::kGpuCopy, control, 0x71, copy), -EINVAL) << "it would pin the helper";
    EXPECT_EQ(call(Op::kGpuCopy, control, kDeferredClass, copy), -protocol::kRefusedInStatus);
    EXPECT_EQ(call(Op::kGpuCopy, STDERR_FILENO, 0x40, copy), -ENOTTY);
    EXPECT_EQ(call(Op::kGpuSealed, control, 0x41, protocol::SealedAddress(0)), -EACCES)
        << "no window";
    raw.MapSlot(0);
    EXPECT_EQ(call(Op::kGpuSealed, control, 0x41, own), -EINVAL);
    EXPECT_EQ(call(Op::kGpuSealed, control, kDeferredClass, protocol::SealedAddress(0)),
              -protocol::kRefusedInStatus);
    EXPECT_EQ(GpuRequestsServed(), served);
    EXPECT_EQ(call(Op::kGpuCopy, control, 0x40, copy), 0);
    EXPECT_EQ(call(Op::kGpuSealed, control, 0x41, protocol::SealedAddress(0)), -EFAULT);
    EXPECT_EQ(GpuRequestsServed(), served + 2);
  });
}

TEST_P(GpuStrictRoot, AJobCannotTurnTheCeilingsOff) {
  const StandIns hardware;
  const SiteFile ceiling("policy.toml", kStrict);
  Confined("gpu.strict = false", [] {
    const GpuClient gpu;
    EXPECT_EQ(gpu.Alloc(0x2080, 1), 0);
    EXPECT_NE(FindGpuObject(1).maker, getpid());
  });
}

TEST_P(GpuStrictRoot, ItDoesNotStartWhereTheDriverGoesByTheCallersUser) {
  const StandIns hardware;
  const HostChange registry(
      "echo 'RegistryDwords: \"RmValidateClientData=0x80\"' >/run/params; "
      "mount --bind /run/params /proc/driver/nvidia/params",
      "umount /proc/driver/nvidia/params");
  EXPECT_EQ(Execute({.argv = {"true"}}).status, 0);
  EXPECT_THAT(Execute({.argv = {"true"}, .policy = kStrict}).Messages(),
              ElementsAre(HasSubstr("RmValidateClientData")));
}

TEST_P(GpuStrictRoot, AContainerListsItsOwnProcessesAndNotTheHosts) {
  const StandIns hardware;
  const SiteFile ceiling("policy.toml", kStrict);
  const GpuClient on_host;
  const UniqueFd control(on_host.control);
  const UniqueFd gpu(on_host.gpu);
  EXPECT_EQ(on_host.Alloc(0x2080, 1), 0);
  Bundle bundle("crun", {kGpu0, "/dev/nvidiactl"}, R"x(exec python3 -Sc "
import array, fcntl, os, struct
control = os.open('/dev/nvidiactl', os.O_RDWR)
def call(number, *words):
    return struct.unpack('8I', fcntl.ioctl(control, 0xc0204600 | number, struct.pack('4IQ2I', *words)))
client = call(0x2b, 0, 0, 0, 0x41, 0, 0, 0)[2]
call(0x2b, client, client, 1, 0x2080, 0, 0, 0)
for kind in 0, 9:
    pids = array.array('I', [kind, 0x2080] + [0] * 951)
    print(call(0x2a, client, 1, 0x2080018d, 0, pids.buffer_info()[0], 3812, 7)[7], *pids[2:5])")x");
  for (const bool wrapped : {false, true}) {
    const Outcome outcome = bundle.Run(wrapped);
    EXPECT_EQ(outcome.out + outcome.err, "0 1 1 0\n31 0 0 0\n") << outcome;
  }
}

// Makes 10,000 calls while another thread flips `word`. Returns how often the driver met
// `forbidden`.
long CountFlipsMet(uint32_t& word, uint32_t allowed, uint32_t forbidden,
                   const std::function<void()>& call) {
  const long before = GpuCallsWith(forbidden);
  std::jthread flipper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      for (const uint32_t value : {allowed, forbidden}) std::atomic_ref(word).store(value);
    }
  });
  for (int round = 0; round < 10'000; ++round) call();
  return GpuCallsWith(forbidden) - before;
}

TEST_P(StrictGpuRaces, AThreadThatFlipsAControlOrAClassWinsOnlyWithoutIt) {
  const StandIns hardware;
  for (const bool strict : {false, true}) {
    Confined(strict ? kStrict : "", [strict] {
      const GpuClient gpu;
      const auto flip = [&](uint32_t escape, size_t index, uint32_t allowed, uint32_t forbidden) {
        std::array<uint32_t, 8> words = {gpu.client};
        const long before = GpuCallsWith(allowed);
        const long won = CountFlipsMet(words[index], allowed, forbidden, [&] {
          if (index == 3) words[2] = 7;
          ioctl(gpu.control, nvidia::EscapeRequest(escape, sizeof words), words.data());
        });
        EXPECT_EQ(won == 0, strict) << won << " of " << allowed;
        EXPECT_GT(GpuCallsWith(allowed), before);
      };
      flip(0x2a, 2, 0x20808001, kDeferredControl);
      flip(0x2b, 3, 0xcbc0, kDeferredClass);
    });
  }
}

// The shim's own copy hides the flip, so this one writes the mailbox itself.
TEST_P(StrictGpuRaces, AThreadThatRewritesTheMailboxNeverWins) {
  const StandIns hardware;
  Confined(kStrict, [] {
    RawClient raw;
    raw.MapSlot(0);
    const int control = raw.Open("/dev/nvidiactl");
    const uint32_t allocate = nvidia::EscapeRequest(0x2b, 32);
    raw.mail().request_bytes = 32;
    uint32_t& object_class = reinterpret_cast<uint32_t*>(raw.mail().request.data())[3];
    int round = 0;
    const auto call = [&] {
      if (++round % 2 == 0) {
        raw.Call(Op::kGpuCopy, control, std::bit_cast<uint64_t>(protocol::GpuCopy{allocate, -1}));
      } else {
        syscall(SYS_ioctl, control, allocate, protocol::SealedAddress(0),
                protocol::Selector{.op = Op::kGpuSealed}.Pack(), raw.session, 0L);
      }
    };
    EXPECT_EQ(CountFlipsMet(object_class, 0xcbc0, kDeferredClass, call), 0);
    EXPECT_THAT(GpuCallsWith(0xcbc0), testing::AllOf(testing::Gt(0), testing::Lt(10'000)));
  });
}

TEST_P(StrictGpuRaces, AThreadThatSwapsTheFileWinsOnlyWithoutIt) {
  const StandIns hardware;
  for (const bool strict : {false, true}) {
    Inside({.policy = strict ? kStrict : "", .env = {"RDMASHIM_LOG=error"}}, [strict] {
      const GpuClient gpu;
      const int other = open("/dev/null", O_RDWR);
      const int target = dup(other);
      const std::jthread swapper([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          for (const int fd : {gpu.control, other}) syscall(SYS_dup3, fd, target, 0);
        }
      });
      const long before = GpuCallsWith(kDeferredControl);
      for (int round = 0; round < 10'000; ++round) {
        nvidia::Control control = {gpu.client, gpu.client, kDeferredControl};
        syscall(SYS_ioctl, target, nvidia::kControlRequest, &control, 0L, 0L, 0L);
      }
      EXPECT_EQ(GpuCallsWith(kDeferredControl) == before, strict);
    });
  }
}

}  // namespace
}  // namespace rdmashim::test
