// Soft-RoCE has no on-demand regions, so the accounting for them is tested here.
#include "broker/ledger/regions.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "broker/ledger/ledger.h"
#include "tests/unit/wire.h"

namespace rdmashim::broker {
namespace {

const auto kPage = static_cast<uint64_t>(getpagesize());

TEST(Regions, CountWholePages) {
  const Regions none;
  EXPECT_EQ(none.BytesWith(Region::Pinned(0, kPage)), kPage);
  EXPECT_EQ(none.BytesWith(Region::Pinned(1, kPage - 1)), kPage);
  EXPECT_EQ(none.BytesWith(Region::Pinned(1, kPage)), 2 * kPage);
  EXPECT_EQ(none.BytesWith(Region::Pinned(kPage - 1, 2)), 2 * kPage);
  EXPECT_EQ(none.BytesWith(Region::Pinned(kPage, UINT64_MAX)), UINT64_MAX);
}

TEST(Regions, DestroyingAnOnDemandTwinRefundsNothing) {
  Regions regions;
  regions.Add(Region{8 * kPage});
  EXPECT_EQ(regions.bytes(), 0);
  regions.Add(Region::Pinned(0, 8 * kPage));
  regions.Remove(8 * kPage);
  regions.Remove(9 * kPage);
  EXPECT_EQ(regions.bytes(), 8 * kPage);
  regions.Remove(8 * kPage);
  EXPECT_EQ(regions.bytes(), 0);
}

TEST(Regions, ACensusOnlyLowersTheBoundAndOnlyIfItMakesSense) {
  Regions regions;
  for (int i = 0; i < 3; ++i) regions.Add(Region::Pinned(0, kPage));
  regions.Add(Region::Pinned(0, 5 * kPage));
  EXPECT_FALSE(regions.LowerTo({{0, 4}})) << "a driver that reports no lengths";
  EXPECT_EQ(regions.bytes(), 8 * kPage);
  EXPECT_TRUE(regions.LowerTo({{kPage, 9}}));
  EXPECT_EQ(regions.bytes(), 3 * kPage);
}

TEST(Regions, RemembersOnlySoManyLengths) {
  Regions regions;
  for (uint64_t length = 1; length <= Regions::kMostLengths; ++length) regions.Add({length});
  EXPECT_EQ(regions.BytesWith({1}), 0);
  EXPECT_EQ(regions.BytesWith({Regions::kMostLengths + 1}), UINT64_MAX);
}

TEST(Ledger, AnOnDemandRegionIsFreeUntilItIsGivenAPinnedRange) {
  policy::Policy policy;
  policy[policy::Key::kPinnedMemory] = {.number = kPage};
  Ledger ledger(policy::Layers(policy), false);
  const auto allowed = [&](const test::Wire& wire) {
    return policy.Allows(ledger.Charge(Cost(wire.request), {gettid(), 0}).at(0));
  };
  ib_uverbs_reg_mr region{};
  region.length = 100 * kPage;
  EXPECT_FALSE(allowed(test::Legacy(IB_USER_VERBS_CMD_REG_MR, region)));
  region.access_flags = verbs::kAccessOnDemand;
  EXPECT_TRUE(allowed(test::Legacy(IB_USER_VERBS_CMD_REG_MR, region)));

  ib_uverbs_rereg_mr change{};
  change.flags = verbs::kReregTranslation;
  change.length = region.length;
  EXPECT_FALSE(allowed(test::Legacy(IB_USER_VERBS_CMD_REREG_MR, change)));
}

}  // namespace
}  // namespace rdmashim::broker
