// What a launch is asked for is done, or the launch stops and says why.
#include <sys/syscall.h>

#include "base/fingerprint.h"
#include "protocol/call.h"
#include "tests/guest/fixture.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_USER_SUITE(Launching);

TEST_P(Launching, AnEmptyOrMisspeltSettingStopsIt) {
  const std::string command = Built("rdmashim");
  const std::string preload = "LD_PRELOAD=" + Built("librdmashim.so");
  const char* const empty = "RDMASHIM_POLICY is empty";
  for (const auto& [words, message] : std::to_array<std::pair<Words, const char*>>({
           {{"RDMASHIM_POLICY=", preload, "echo", "ran"}, empty},
           {{"RDMASHIM_POLICY=", command, "run", "echo", "ran"}, empty},
           {{"RDMASHIM_POLICY=", command, "topo"}, empty},
           {{"RDMASHIM_POLICY=", command, "doctor"}, empty},
           {{command, "run", "env", "RDMASHIM_POLICY=", "echo", "ran"}, empty},
           {{command, "run", "env", "RDMASHIM_POLICY=", command, "run", "echo", "ran"}, empty},
           {{"RDMASHIM_EARLY_CHECK=off", preload, "echo", "ran"}, "neither 0 nor 1"},
           {{command, "run", "--device", "", "echo", "ran"}, "name a device"},
           {{command, "run", "--gpu", "", "echo", "ran"}, "--gpu"},
       })) {
    const Outcome outcome = Execute({.argv = Join({"env"}, words), .mode = Mode::kNative});
    EXPECT_EQ(outcome.status, 125) << testing::PrintToString(words);
    EXPECT_THAT(outcome.out, IsEmpty());
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
  const Words overridden = {"env",      "RDMASHIM_POLICY=", command, "run",
                            "--policy", "/dev/null",        "echo",  "ran"};
  EXPECT_EQ(Execute({.argv = overridden, .mode = Mode::kNative}).out, "ran\n");
}

TEST_P(Launching, TwoCopiesOfTheShimServeAsOne) {
  const Scratch tools;
  Shell("cp " + Built("rdmashim") + " " + Built("librdmashim.so") + " " + tools.path());
  const std::string both =
      "LD_PRELOAD=" + tools.path() + "/librdmashim.so:" + Built("librdmashim.so");
  const std::string policy = "RDMASHIM_POLICY=" + tools.Write("one.toml", "rdma.devices = 'rxe1'");
  for (const Words& launcher : std::to_array<Words>({
           {both},
           {Built("rdmashim"), "run", "env", both},
           {Built("rdmashim"), "run", tools.path() + "/rdmashim", "run"},
       })) {
    const Outcome outcome = Execute({.argv = Join(Join({"env", policy}, launcher), {"ibv_devinfo"}),
                                     .mode = Mode::kNative,
                                     .user = GetParam()});
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_THAT(outcome.out,
                testing::AllOf(HasSubstr("PORT_ACTIVE"), testing::Not(HasSubstr("rxe0"))));
    EXPECT_THAT(outcome.err, IsEmpty());
  }
}

// Every release's launcher stops at EXDEV, and the first goes on after any other error.
TEST_P(Launching, AnotherVersionIsNotLeftToThinkThatItsPolicyHolds) {
  Confined("", [] {
    const auto hello = [](const std::string& policy) {
      const protocol::Selector other = {.version = protocol::kVersion + 1,
                                        .op = protocol::Op::kHello};
      return ErrorOf(syscall(SYS_ioctl, -1, uint64_t{protocol::kCallRequest},
                             Fingerprint(policy.data(), policy.size()), other.Pack()));
    };
    EXPECT_EQ(hello("/another.toml"), EXDEV);
    EXPECT_EQ(hello(getenv("RDMASHIM_POLICY")), protocol::kVersionMismatch);
  });
}

}  // namespace
}  // namespace rdmashim::test
