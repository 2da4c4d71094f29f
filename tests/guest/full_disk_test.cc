// The files that rdmashim writes, on a disk that fills.
#include "absl/strings/str_cat.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"

namespace rdmashim::test {
namespace {

class FullDisk : public GuestTest {
 protected:
  static constexpr const char* kPolicy = "audit = {file = '/run/small/log', flows = true}";
  static constexpr const char* kNotice = "cannot write the audit log /run/small/log: No space";

  const HostChange disk_{
      "mkdir /run/small; mount -t tmpfs -o size=8k tmpfs /run/small; head -c 4096 /dev/zero "
      ">/run/small/filler",
      "umount -l /run/small; rmdir /run/small"};
};
INSTANTIATE_TEST_SUITE_P(, FullDisk, testing::Values(User::kRoot), UserName);

TEST_P(FullDisk, LostFlowsGetOneLineWhileTheJobRunsAndLeaveTheLogWhole) {
  const Outcome outcome = Confined(kPolicy, [] {
    for (int i = 0; i < 12; ++i) const Loopback pair;
    EXPECT_GT(OwnStatus()["audit_records_lost"], 4);
    dprintf(STDERR_FILENO, "still running\n");
  });
  const std::string meanwhile = outcome.err.substr(0, outcome.err.find("still running"));
  EXPECT_THAT((Outcome{0, "", meanwhile}.Messages()),
              testing::ElementsAre(testing::HasSubstr(kNotice)));
  const std::string log = ReadFile("/run/small/log");
  EXPECT_TRUE(log.ends_with("}\n"));
  EXPECT_GT(JsonLines(log).size(), 4);
}

TEST_P(FullDisk, AContainerIsToldTooThoughItsBrokerHasNoStderr) {
  Shell("head -c 4096 /dev/zero >/run/small/rest");
  const SiteFile ceiling("policy.toml", kPolicy);
  const std::string pingpong = absl::StrCat("ibv_rc_pingpong -d rxe0 -g 1 -n 1 -p ", FreshPort());
  Bundle bundle(
      "runc", {"/dev/infiniband/uverbs0"},
      absl::StrCat(pingpong, " & until ", pingpong, " 127.0.0.1; do sleep 1; done; wait"));
  EXPECT_THAT(bundle.Run().Messages(), testing::ElementsAre(testing::HasSubstr(kNotice)));
}

TEST_P(FullDisk, LearnLeavesNoEmptyPolicy) {
  Shell("head -c 4096 /dev/zero >/run/small/rest");
  const Outcome outcome = Rdmashim({"learn", "-o", "/run/small/job.toml", "--", "true"});
  EXPECT_EQ(outcome.status, 125);
  EXPECT_THAT(outcome.err, testing::HasSubstr("No space"));
  EXPECT_NE(access("/run/small/job.toml", F_OK), 0);
}

}  // namespace
}  // namespace rdmashim::test
