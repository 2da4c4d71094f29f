// The site's files and the job's own, as layers of a running sandbox.
#include <gmock/gmock.h>
#include <sys/syscall.h>

#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

RDMASHIM_ROOT_SUITE(SiteLayers);

TEST_P(SiteLayers, AJobInAuditModeIsLoggedAndTheCeilingStillHolds) {
  const Log log;
  std::optional<SiteFile> ceiling;
  if (IsOuter())
    ceiling.emplace("policy.toml", log.Keys() + "rdma = {devices = 'rxe0', limits.pds = 2}");
  Confined("mode = 'audit'\nrdma = {devices = [], limits.pds = 1}", [] {
    EXPECT_THAT(DeviceNames(), ElementsAre("rxe0"));
    ibv_context* context = OpenDevice();
    for (const int error : {0, 0, ENOMEM}) EXPECT_EQ(ErrorOf(ibv_alloc_pd(context)), error);
    EXPECT_EQ(OwnStatus()["layers"].size(), 2);
  });
  const std::vector<Json> records = log.Read();
  ASSERT_EQ(records.size(), 2);
  EXPECT_EQ(records[0]["verdict"], "would_refuse");
  EXPECT_THAT(records[0]["layer"].get<std::string>(), testing::StartsWith("/tmp/"));
  EXPECT_EQ(records[1]["verdict"], "refused");
  EXPECT_EQ(records[1]["layer"], "/etc/rdmashim/policy.toml");
}

TEST_P(SiteLayers, ACeilingInAuditModeLoosensNothing) {
  std::optional<SiteFile> ceiling;
  if (IsOuter())
    ceiling.emplace("policy.toml",
                    "mode = 'audit'\naccept = 'netlink_view'\nrdma.qp_types = ['raw_packet']");
  const Outcome outcome = Inside({}, [] {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    ibv_cq* cq = ibv_create_cq(pd->context, 1, nullptr, nullptr, 0);
    EXPECT_EQ(ErrorOf(syscall(SYS_io_uring_setup, 1, nullptr)), ENOSYS);
    EXPECT_NE(CreateQp(pd, cq), nullptr);
    EXPECT_EQ(CreateQp(pd, cq, IBV_QPT_RAW_PACKET), nullptr);
  });
  EXPECT_THAT(outcome.Messages(),
              ElementsAre(AllOf(HasSubstr("would refuse"), HasSubstr("ceiling")),
                          AllOf(HasSubstr(": refused"), HasSubstr("(the default policy)"))));
}

TEST_P(SiteLayers, CheckShowsWhatATenantWouldGet) {
  const SiteFile tenant("tenants/account/physics.toml",
                        "rdma = {devices = 'rxe1', limits.qps = 8}");
  const SiteFile job("policies/job.toml", "rdma.limits = {qps = 99, cqs = 3}");
  const Json report =
      Json::parse(Rdmashim({"check", "/etc/rdmashim/policies/job.toml", "--json", "--tenant",
                            "account/physics", "--tenant", "user/absent"})
                      .out);
  EXPECT_EQ(report["layers"].size(), 2);
  EXPECT_EQ(report["settings"]["rdma.limits.qps"], 8);
  EXPECT_EQ(report["settings"]["rdma.limits.cqs"], 3);
  EXPECT_THAT(Rdmashim({"check", "--tenant", "account/physics"}).out,
              testing::ContainsRegex("uverbs0 +hidden"));
  for (const char* bad : {"physics", "team/physics", "account/../../policy"}) {
    EXPECT_THAT(Rdmashim({"check", "--tenant", bad}).Messages(),
                ElementsAre(HasSubstr("KIND/NAME")));
  }
  EXPECT_EQ(Rdmashim({"check"}).status, 125);
}

TEST_P(SiteLayers, ANestedLaunchNeverIgnoresItsOwnPolicy) {
  const std::string run = Built("rdmashim") + " run ";
  const auto nested = [&](const std::string& outer, const std::string& inner) {
    const std::string files = "mkdir in; : >job.toml; echo 'rdma.devices = []' >in/job.toml; ";
    return Execute({.argv = {"sh", "-c", files + outer + " sh -c '" + inner + "'"},
                    .mode = Mode::kNative})
        .status;
  };
  for (const std::string& outer :
       {run + "--policy job.toml",
        "RDMASHIM_POLICY=job.toml LD_PRELOAD=" + Built("librdmashim.so")}) {
    EXPECT_EQ(
        nested(outer, "cd in; " + run + "/bin/true && " + run + "--policy ../job.toml /bin/true"),
        0);
    EXPECT_EQ(nested(outer, "cd in; " + run + "--policy job.toml /bin/true"), 125);
    EXPECT_EQ(nested(outer, "cd in; RDMASHIM_POLICY=job.toml /bin/true"), 125);
    EXPECT_EQ(nested(outer, "cp in/job.toml .; " + run + "--policy $PWD/job.toml /bin/true"), 125);
  }
}

}  // namespace
}  // namespace rdmashim::test
