// The limits on the last snapshots that a node keeps. tests/guest/why_test.cc has real jobs.
#include "control/ended.h"

#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "tests/support/launch.h"

namespace rdmashim::control {
namespace {

class Ended : public testing::Test {
 protected:
  void Keep(const std::string& sandbox, const char* user, size_t bytes = 0) {
    const Ownership ownership = {{{"user", user}}, {"job:" + sandbox}};
    ASSERT_TRUE(KeepLastSnapshot(sandbox, ownership, Encode(Snapshot{std::string(bytes, 'h')}),
                                 folder_.path())
                    .ok());
  }
  std::vector<Reply> Recall(const std::string& sandbox) {
    return RecallEnded([&](const Entry& one) { return one.selectors.at(0) == "job:" + sandbox; },
                       folder_.path());
  }

  test::Scratch folder_;
};

TEST_F(Ended, ATenantWithManyJobsPushesOutOnlyItsOwn) {
  Keep("anns", "ann");
  for (size_t i = 0; i < kMostEndedSandboxes + 20; ++i) Keep(absl::StrCat(i), "bob");
  EXPECT_EQ(ListFolder(folder_.path()).size(), kMostEndedSandboxes);
  EXPECT_THAT(Recall("0"), testing::IsEmpty());
  EXPECT_TRUE(std::get<Snapshot>(Recall("anns").at(0).answer.value()).recalled_ms);
}

TEST_F(Ended, ATenantWithLargeJobsPushesOutOnlyItsOwn) {
  for (int i = 0; i < 100; ++i) Keep(absl::StrCat("anns", i), "ann");
  for (int i = 0; i < 70; ++i) Keep(absl::StrCat(i), "bob", kMostBytesOfLastSnapshot - 1024);
  EXPECT_TRUE(absl::IsOutOfRange(KeepLastSnapshot(
      "large", {}, std::string(kMostBytesOfLastSnapshot + 1, 'h'), folder_.path())));
  size_t bytes = 0;
  for (const std::string& name : ListFolder(folder_.path()))
    bytes += test::ReadFile(folder_.path() + "/" + name).size();
  EXPECT_LE(bytes, kMostBytesOfEnded);
  EXPECT_GT(bytes, kMostBytesOfEnded - 2 * kMostBytesOfLastSnapshot);
  EXPECT_EQ(Recall("anns0").size(), 1);
  EXPECT_EQ(Recall("69").size(), 1);
}

TEST_F(Ended, OneThatCannotBeReadIsNamed) {
  const std::string head = R"({"version":1,"owner":{},"selectors":["job:a"],"protocol":)";
  for (const auto& [protocol, cause] :
       {std::pair(kProtocol + 1, "another release"), {kProtocol, "is damaged"}}) {
    std::ignore = folder_.Write("a", absl::StrCat(head, protocol, "}\nnonsense"));
    EXPECT_THAT(std::string(Recall("a").at(0).answer.status().message()),
                testing::HasSubstr(cause));
  }
}

}  // namespace
}  // namespace rdmashim::control
