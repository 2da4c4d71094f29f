// The NVIDIA tables, and the [gpu] table of the policy.
#include <gmock/gmock.h>

#include "broker/state/configure.h"
#include "nvidia/escapes.h"
#include "nvidia/nodes.h"
#include "nvidia/table.h"
#include "policy/reader.h"
#include "tests/unit/wire.h"

namespace rdmashim::nvidia {
namespace {

using testing::HasSubstr;

bool IsTrapped(const std::vector<RequestPattern>& patterns, uint32_t request) {
  return std::ranges::any_of(patterns,
                             [&](const auto& one) { return (request & one.mask) == one.value; });
}

TEST(NvidiaTables, TheFilterTrapsExactlyWhatNeedsTheBroker) {
  for (uint32_t capabilities = 0; capabilities <= kAny; ++capabilities) {
    for (const unsigned driver : {kOldestDriver, kNewestDriver}) {
      const std::vector<RequestPattern> patterns = TrappedRequests(capabilities, driver);
      for (uint32_t request = 0; request < 1024; ++request) {
        const Row* row = FindUvmRequest(request, driver);
        const bool allowed = row != nullptr && (row->capabilities & capabilities) != 0;
        EXPECT_EQ(IsTrapped(patterns, request), request >= 3 && request <= 255 && !allowed)
            << request;
      }
      for (const uint32_t request : {0xca3046d9, 0x0a28ffd9U, 0xc01046d3, 0xc020462a}) {
        EXPECT_TRUE(IsTrapped(patterns, request)) << request;
      }
      // RM_FREE, and TCGETS2, which has RM_CONTROL's number.
      EXPECT_FALSE(IsTrapped(patterns, 0xc0104629) || IsTrapped(patterns, 0x802c542a));
      std::vector<RequestPattern> most = patterns;
      std::ranges::copy(kTrappedAtAnySize, std::back_inserter(most));
      EXPECT_TRUE(confine::MakeConfinement({}, {true, true, most, 1024}, true).ok());
    }
  }
}

TEST(NvidiaTables, ARenumberedControlFollowsTheDriver) {
  EXPECT_THAT(FindSubcommand(Subcommand::kControl, 0x20801358, 570)->name,
              HasSubstr("INFOROM_SUPPORT"));
  EXPECT_THAT(FindSubcommand(Subcommand::kControl, 0x20801358, 575)->name, HasSubstr("STATUS"));
  EXPECT_EQ(FindSubcommand(Subcommand::kControl, 0x20801359, 575), nullptr);
  EXPECT_NE(FindSubcommand(Subcommand::kControl, 0x730120, 550), nullptr);
  EXPECT_EQ(FindSubcommand(Subcommand::kControl, 0x730120, 555), nullptr) << "it runs ACPI methods";
  EXPECT_EQ(FindSubcommand(Subcommand::kClass, 0xcec0, 550), nullptr);
  EXPECT_NE(FindUvmRequest(23, 595), nullptr);
  EXPECT_EQ(FindUvmRequest(23, 610), nullptr);
}

TEST(NvidiaNodes, GoByTheNamesOfTheCharacterMajors) {
  const auto majors = NvidiaMajors(
      "Character devices:\n195 nvidia-frontend\n508 nvidia-uvm\n\nBlock devices:\n250 gdrdrv\n");
  EXPECT_EQ(FindNode(majors, makedev(195, 3))->path, "/dev/nvidia3");
  EXPECT_EQ(FindNode(majors, makedev(508, 1))->path, "/dev/nvidia-uvm-tools");
  EXPECT_FALSE(FindNode(majors, makedev(508, 2)) || FindNode(majors, makedev(250, 0)));
}

TEST(GpuPolicy, NamesAGpuInEachWay) {
  const policy::Need gpu = {.key = policy::Key::kGpuDevices,
                            .value = 3,
                            .device = "GPU-0123abcd-0000-0000-0000-000000000000",
                            .pci_address = "0000:1a:00.0"};
  for (const std::string name :
       {"3", "' 3'", "'gpu-0123ABCD-0000-0000-0000-000000000000'", "'00000000:1A:00.0'"}) {
    EXPECT_TRUE(policy::ParsePolicy("gpu.devices = " + name, "")->Allows(gpu)) << name;
  }
  EXPECT_FALSE(policy::ParsePolicy("gpu.devices = [0, '1b:00.0']", "")->Allows(gpu));
  for (const std::string name : {"-1", "'GPU-0123'", "'all'", "1.5", "true"}) {
    EXPECT_THAT(std::string(policy::ParsePolicy("gpu.devices = " + name, "").status().message()),
                HasSubstr("indexes"))
        << name;
  }
}

TEST(GpuPolicy, ReadsAnExtraRowOnlyWhereItCannotBeMisread) {
  const policy::Need control = {.key = policy::Key::kExtraControls, .value = 0x20800a4c};
  EXPECT_FALSE(policy::Policy().Allows(control));
  for (const std::string list : {"0x20800a4c", "[1, 0x2080_0A4C]", "' 0X20800a4c'"}) {
    EXPECT_TRUE(policy::ParsePolicy("gpu.extra_controls = " + list, "")->Allows(control)) << list;
  }
  for (const std::string list : {"'20800122'", "'20800a4c'", "0x100000000", "-1", "true", "'*'"}) {
    EXPECT_THAT(
        std::string(policy::ParsePolicy("gpu.extra_controls = " + list, "").status().message()),
        HasSubstr("gpu.extra_controls"))
        << list;
  }
}

TEST(GpuPolicy, EveryFormOfRegistrationNeedsDmabufAndItsRights) {
  struct Form {
    uint16_t method, fd, access;
  };
  for (const Form form : {Form{UVERBS_METHOD_REG_DMABUF_MR, UVERBS_ATTR_REG_DMABUF_MR_FD,
                               UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS},
                          Form{verbs::kMethodRegMr, 7, 6}}) {
    verbs::Builder ioctl(RDMA_DRIVER_MLX5, UVERBS_OBJECT_MR, form.method);
    ioctl.Add(form.fd, form.fd == 7 ? 0 : 4, 9);
    ioctl.Add(form.access, 4, verbs::kAccessRemoteWrite);
    if (form.fd != 7) ioctl.Add(0x1000, 4, 1);  // mlx5's flags
    const test::Wire wire(ioctl);
    EXPECT_EQ(policy::FirstRefused({.dmabuf = false}, wire.request)->key, policy::Key::kDmabuf);
    EXPECT_EQ(policy::FirstRefused({.remote_access = 0}, wire.request)->key,
              policy::Key::kRemoteAccess);
    EXPECT_FALSE(policy::FirstRefused({}, wire.request));
  }
}

}  // namespace
}  // namespace rdmashim::nvidia
