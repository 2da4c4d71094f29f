// What a user asks for takes effect, or the command fails and says why.
#include <fcntl.h>

#include <filesystem>

#include "base/files.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

RDMASHIM_GUEST_SUITE(SiteFiles);
RDMASHIM_ROOT_SUITE(AskedFor);

TEST_P(SiteFiles, OneThatIsBeingWrittenAgainIsWaitedFor) {
  const SiteFile ceiling("policy.toml", "");
  UniqueFd writer(open("/etc/rdmashim/policy.toml", O_WRONLY | O_TRUNC | O_CLOEXEC));
  Child job({.argv = {"ibv_devices"}, .mode = Mode::kRun, .user = GetParam()});
  // Others than root can tell only that the file has just been emptied.
  const auto is_reading = [&] {
    std::ignore = ftruncate(writer.get(), 0);
    return !Shell(
                "find /proc/[0-9]*/fd -lname /etc/rdmashim/policy.toml -perm -u+r ! -perm -u+w "
                "2>/dev/null || true")
                .empty();
  };
  EXPECT_TRUE(Eventually(is_reading));
  ASSERT_TRUE(WriteAll(writer.get(), "rdma.devices = 'rxe1'"));
  writer = UniqueFd();
  const Outcome outcome = job.Wait();
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("rxe1"), testing::Not(HasSubstr("rxe0")))) << outcome;
}

TEST_P(AskedFor, NothingStartsUnderHalfOfASitesFile) {
  const SiteFile tenant("tenants/account/physics.toml", "rdma.limits.qps = 4\n");
  const auto check = [] { return Rdmashim({"check", "--tenant", "account/physics", "--json"}); };
  const Json whole = Json::parse(check().out)["layers"][0];
  {
    const UniqueFd writer(open("/etc/rdmashim/tenants/account/physics.toml", O_WRONLY | O_CLOEXEC));
    const Outcome outcome = check();
    EXPECT_EQ(outcome.status, 125);
    EXPECT_THAT(outcome.err, HasSubstr("physics.toml is still being written"));
  }
  // An empty file that nobody is writing is a policy, and reports tell it from the other.
  std::filesystem::resize_file("/etc/rdmashim/tenants/account/physics.toml", 0);
  const Json empty = Json::parse(check().out)["layers"][0];
  EXPECT_EQ(empty["file"], whole["file"]);
  EXPECT_NE(empty["policy"], whole["policy"]);
}

TEST_P(AskedFor, NothingStartsUnderHalfOfASitesSetting) {
  const auto expect_waits = [](const std::string& name, const std::string& text,
                               const Words& argv) {
    const SiteFile setting(name, text);
    const auto run = [&] { return Execute({.argv = argv, .mode = Mode::kNative}); };
    EXPECT_EQ(run().status, 0) << name;
    const UniqueFd writer(open(("/etc/rdmashim/" + name).c_str(), O_WRONLY | O_CLOEXEC));
    const Outcome outcome = run();
    EXPECT_EQ(outcome.status, 125) << outcome;
    EXPECT_THAT(outcome.err, HasSubstr(name + " is still being written"));
  };
  expect_waits("runtime", "/bin/true", {Built("rdmashim-runtime"), "list"});
  expect_waits("nvidia-driver-root", "/run/nvidia", {Built("rdmashim"), "run", "--", "true"});
}

TEST_P(AskedFor, CheckFailsForATenantThatHasNoFile) {
  const SiteFile tenant("tenants/account/physics.toml", "");
  EXPECT_EQ(Rdmashim({"check", "--tenant", "account/physics"}).status, 0);
  for (const std::string name : {"account/Physics", "account/physics.toml", "user/physics"}) {
    const Outcome outcome = Rdmashim({"check", "--tenant", name});
    EXPECT_EQ(outcome.status, 125);
    EXPECT_THAT(outcome.err, HasSubstr("the tenant " + name + " has no file"));
  }
}

TEST_P(AskedFor, AReportThatCannotBeWrittenFails) {
  for (const char* words : {"addresses", "status --prometheus", "check /dev/null", "topo --json"}) {
    const auto status = [&](const char* file) {
      return Execute({.argv = {"sh", "-c", Built("rdmashim") + " " + words + " >" + file},
                      .mode = Mode::kNative})
          .status;
    };
    EXPECT_EQ(status("/dev/null"), 0) << words;
    EXPECT_EQ(status("/dev/full"), 125) << words;
  }
}

TEST_P(AskedFor, NoValueIsDroppedInSilence) {
  EXPECT_EQ(Rdmashim({"addresses", "--name", ""}).status, 125);
  const Outcome learnt = Execute({.argv = {Built("rdmashim"), "learn", "-o", "-", "--", "true"},
                                  .mode = Mode::kNative,
                                  .policy = "rdma.devices = []"});
  EXPECT_THAT(learnt.err, HasSubstr("without RDMASHIM_POLICY"));
}

}  // namespace
}  // namespace rdmashim::test
