// Classes and controls that stock programs send, and the one that gpu.peermem withholds.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>

#include <bit>

#include "absl/strings/str_cat.h"
#include "protocol/gpu_helper.h"
#include "protocol/window.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

RDMASHIM_USER_SUITE(GpuRows);

TEST_P(GpuRows, AnEventMayNameItsClassInItsParameters) {
  const StandIns hardware;
  for (const char* policy : {"", "gpu.strict = true"}) {
    const Outcome outcome = NativeAndConfined(policy, [](bool /*confined*/) {
      const GpuClient gpu;
      for (const uint32_t inner : {0x79, 0x5080}) {
        std::array<uint32_t, 6> event = {gpu.client, gpu.client, inner};
        nvidia::Allocation call = {
            gpu.client, gpu.client,   inner, 0x05, reinterpret_cast<uintptr_t>(event.data()),
            0,          sizeof event, 0,     0};
        EXPECT_EQ(ioctl(gpu.control, nvidia::EscapeRequest(0x2b, sizeof call), &call), 0);
        EXPECT_EQ(call.status, inner == 0x79 ? 0 : nvidia::kInvalidClass);
      }
    });
    EXPECT_THAT(outcome.Messages(), testing::IsEmpty());
  }
}

TEST_P(GpuRows, UtilityReadsAGpusHealthAndChangesNothing) {
  const StandIns hardware;
  NativeAndConfined("gpu.capabilities = ['utility']", [](bool confined) {
    const GpuClient gpu;
    // Remapped rows, NVLink's errors, ECC, the need for a reset, the module, and the chipset.
    for (const uint32_t reads : {0x20801344, 0x20803009, 0x20803401, 0x208001ab, 0x20802609, 0x104})
      EXPECT_EQ(gpu.Control(reads), 0) << reads;
    // These clear PCIe's counters, and mark the GPU for a reset.
    for (const uint32_t writes : {0x20801814, 0x208001a9})
      EXPECT_EQ(gpu.Control(writes), confined ? nvidia::kNotSupported : 0) << writes;
  });
}

constexpr uint32_t kMemoryHandle = 1;
constexpr uint32_t kPeerHandle = 2;
constexpr uint32_t kGpuAddress = 0x70000;
constexpr const char* kNoPinning = "gpu = {peermem = false, gdrcopy = false, storage = false";

TEST_P(GpuRows, WithoutPeermemCudaWorksAndNoDriverCanPinItsMemory) {
  const StandIns hardware;
  for (const auto& [policy, pins] : std::vector<std::pair<std::string, bool>>{
           {"gpu.peermem = false", false},
           {absl::StrCat(kNoPinning, ", strict = false}"), false},
           {absl::StrCat("mode = 'audit'\n", kNoPinning, "}"), true},
           {"gpu = {gdrcopy = false, storage = false, strict = true}", true},
           {"gpu = {peermem = false, gdrcopy = true, storage = false}", true},
           {"gpu = {peermem = false, gdrcopy = false, storage = true}", true}}) {
    Confined(policy, [pinnable = pins] {
      const GpuClient gpu;
      EXPECT_EQ(gpu.Alloc(0x40, kMemoryHandle, 65536), 0);
      EXPECT_EQ(gpu.Alloc(0x503c, kPeerHandle), 0);
      std::array<uint32_t, 8> range = {kMemoryHandle, 0, kGpuAddress, 0, 65536};
      nvidia::Control call = {gpu.client,
                              kPeerHandle,
                              nvidia::kRegisterVideoMemory,
                              0,
                              reinterpret_cast<uintptr_t>(range.data()),
                              sizeof range,
                              nvidia::kInvalidArgument};
      EXPECT_EQ(ioctl(gpu.control, nvidia::kControlRequest, &call), 0);
      EXPECT_EQ(call.status, 0);
      EXPECT_EQ(FindGpuObject(kMemoryHandle).pinnable_at, pinnable ? kGpuAddress : 0);
      call.cmd = nvidia::kUnregisterVideoMemory;
      EXPECT_EQ(ioctl(gpu.control, nvidia::kControlRequest, &call), 0);
      EXPECT_EQ(call.status, 0);
    });
  }
}

TEST_P(GpuRows, WithoutPeermemAProgramWithoutTheShimRegistersNothing) {
  const StandIns hardware;
  for (const bool peermem : {true, false}) {
    Confined(absl::StrCat(peermem ? "gpu = {peermem = true" : kNoPinning, ", strict = true}"),
             [peermem] {
               RawClient raw;
               raw.MapSlot(0);
               const int control = raw.Open("/dev/nvidiactl");
               verbs::Store(raw.mail().request,
                            nvidia::Control{.cmd = nvidia::kRegisterVideoMemory});
               raw.mail().request_bytes = sizeof(nvidia::Control);
               const long served = GpuRequestsServed();
               raw.Call(protocol::Op::kGpuCopy, control,
                        std::bit_cast<uint64_t>(protocol::GpuCopy{nvidia::kControlRequest, -1}));
               syscall(SYS_ioctl, control, nvidia::kControlRequest, protocol::SealedAddress(0),
                       protocol::Selector{.op = protocol::Op::kGpuSealed}.Pack(), raw.session, 0L);
               EXPECT_EQ(GpuRequestsServed() - served, peermem ? 2 : 0);
             });
  }
}

TEST_P(GpuRows, TheMigMonitorIsHiddenUnderADriverThatWouldCloseTheBrokersFds) {
  const StandIns hardware("550.163.01");
  NativeAndConfined("", [](bool confined) {
    EXPECT_EQ(ErrorOf(open("/dev/nvidia-caps/nvidia-cap2", O_RDONLY)), confined ? ENOENT : 0);
    EXPECT_GE(open("/dev/nvidia-caps/nvidia-cap138", O_RDONLY), 0);
  });
}

}  // namespace
}  // namespace rdmashim::test
