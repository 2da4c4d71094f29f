// A node that exists before its driver loads, as NVIDIA's do after an unload. slurm_test.cc has the
// same under Slurm.
#include "absl/strings/str_cat.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"

namespace rdmashim::test {
namespace {

constexpr const char* kLoadLateUvm = "insmod /run/standin/standin_late.ko name=nvidia-uvm";

// The one that the stand-in will get.
std::string NextMajor() {
  return Shell(absl::StrCat(kLoadLateUvm, "; printf $(stat -c %Hr /dev/late); rmmod standin_late"));
}

TEST(LateNodes, StayShutInAVoluntarySandbox) {
  const HostChange stale("mknod -m 666 /dev/stale c " + NextMajor() + " 0", "rm /dev/stale");
  for (const Mode mode : {Mode::kNative, Mode::kRun}) {
    const Outcome outcome = RunAround(
        {.mode = mode, .user = User::kNobody}, "", [] { Shell(kLoadLateUvm); },
        "for node in stale late; do busybox sh -c \"true </dev/$node\" && echo $node; done");
    Shell("rmmod standin_late");
    EXPECT_EQ(outcome.out.find("stale\n") != std::string::npos, mode == Mode::kNative) << outcome;
    EXPECT_EQ(outcome.out.find("late\n") != std::string::npos, mode == Mode::kNative) << outcome;
  }
}

TEST(LateNodes, NoContainerMayHaveARuleThatWouldOpenOne) {
  const std::string major = NextMajor();
  const Json rule = {
      {"allow", true}, {"type", "c"}, {"major", std::stoi(major)}, {"access", "rwm"}};
  for (const Words& nodes : {Words{}, Words{"/dev/infiniband/uverbs0"}}) {
    Bundle bundle("runc", nodes, "mknod /dev/late c " + major + " 0; true </dev/late");
    bundle.spec["linux"]["resources"]["devices"].push_back(rule);
    // The device cgroup lets the open through, and only the driver is missing.
    EXPECT_THAT(bundle.Run(false).err, testing::HasSubstr("No such device"));
    const Outcome refused = bundle.Run();
    EXPECT_EQ(refused.status, 125);
    EXPECT_THAT(refused.err, testing::HasSubstr("allows c " + major + ":*, where"));

    const HostChange unrelated("insmod /run/standin/standin_late.ko", "rmmod standin_late");
    const Outcome honest = bundle.Run();
    EXPECT_EQ(honest.status, 0) << honest;
  }
}

}  // namespace
}  // namespace rdmashim::test
