#include "policy/reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace rdmashim::policy {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Policy Parse(const std::string& text) {
  const absl::StatusOr<Policy> policy = ParsePolicy(text, "p.toml");
  EXPECT_TRUE(policy.ok()) << policy.status();
  return policy.value_or(Policy{});
}

std::string ErrorIn(const std::string& text) {
  return std::string(ParsePolicy(text, "p.toml").status().message());
}

TEST(Reader, AnEmptyFileIsTheDefaultPolicy) {
  const Policy policy = Parse("");
  EXPECT_FALSE(policy.devices);
  EXPECT_EQ(policy.rules.remote_access, verbs::kAccessAllRemote);
  EXPECT_THAT(policy.limits, testing::Each(std::nullopt));
}

TEST(Reader, ReadsEachKey) {
  const Policy policy = Parse(R"(
    version = 1
    accept = ["hidden_nodes"]
    [rdma]
    devices = ["mlx5_*", "0000:17:00.0"]
    remote_access = ["read", "atomic"]
    [rdma.limits]
    pds = 0
  )");
  EXPECT_NE(policy.accepted, 0);
  EXPECT_THAT(policy.devices, testing::Optional(ElementsAre("mlx5_*", "0000:17:00.0")));
  EXPECT_EQ(policy.rules.remote_access, verbs::kAccessRemoteRead | verbs::kAccessRemoteAtomic);
  EXPECT_EQ(policy.limits[static_cast<size_t>(verbs::Resource::kPd)], 0);
}

TEST(Reader, AnErrorSaysWhereAndWhat) {
  EXPECT_THAT(ErrorIn("version = 2"), HasSubstr("p.toml:1:11: version takes 1"));
  EXPECT_THAT(ErrorIn("[rdma]\nremote_access = ['read', 'all']"),
              HasSubstr("p.toml:2:26: rdma.remote_access takes a list of any of \"read\""));
  EXPECT_THAT(ErrorIn("rdma.devices = [0]"), HasSubstr("quoted names"));
  EXPECT_THAT(ErrorIn("rdma.limits.pds = -1"), HasSubstr("a whole number"));
  EXPECT_THAT(ErrorIn("rdma.limits.pds = 1.5"), HasSubstr("a whole number"));
  EXPECT_THAT(ErrorIn("rdma = 1"), HasSubstr("write [rdma]"));
  EXPECT_THAT(ErrorIn("[rmda]"), HasSubstr("p.toml:1:2: unknown key rmda"));
  EXPECT_THAT(ErrorIn("a = "), HasSubstr("p.toml:1:"));
}

}  // namespace
}  // namespace rdmashim::policy
