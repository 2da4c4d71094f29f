// Soft-RoCE has no on-demand regions, so the accounting for them is tested here.
#include "broker/rdma/ledger/regions.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <random>

#include "broker/rdma/ledger/ledger.h"
#include "tests/unit/wire.h"

namespace rdmashim::broker {
namespace {

const auto kPage = static_cast<uint64_t>(getpagesize());

Region Pinned(uint64_t start, uint64_t length) { return {{length, start}, true}; }

TEST(Regions, CountWholePages) {
  const Regions none;
  EXPECT_EQ(none.BytesWith(Pinned(0, kPage)), kPage);
  EXPECT_EQ(none.BytesWith(Pinned(1, kPage - 1)), kPage);
  EXPECT_EQ(none.BytesWith(Pinned(1, kPage)), 2 * kPage);
  EXPECT_EQ(none.BytesWith(Pinned(kPage - 1, 2)), 2 * kPage);
  EXPECT_EQ(none.BytesWith(Pinned(kPage, UINT64_MAX)), UINT64_MAX);
}

TEST(Regions, DestroyingAnOnDemandTwinRefundsNothing) {
  for (const uint64_t iova : {uint64_t{0}, Region::kAnyIova}) {
    Regions regions;
    regions.Add({{8 * kPage, iova}});
    EXPECT_EQ(regions.bytes(), 0);
    regions.Add(Pinned(0, 8 * kPage));
    regions.Remove({8 * kPage});
    regions.Remove({9 * kPage});
    EXPECT_EQ(regions.bytes(), 8 * kPage);
    regions.Remove({8 * kPage});
    EXPECT_EQ(regions.bytes(), 0);
  }
}

// Regions of one length come and go: aligned or not, and pinned or not. Without twins the count is
// exact. With them, and with addresses that a driver chooses, it is never too low.
TEST(Regions, AgreeWithTheTruthAfterEachRandomStep) {
  for (const bool hostile : {false, true}) {
    Regions regions;
    std::vector<Region> live;
    std::minstd_rand random(1);
    for (uint64_t step = 0; step < 20000; ++step) {
      if (live.size() > random() % 12) {
        const auto gone = live.begin() + static_cast<long>(random() % live.size());
        regions.Remove(*gone);
        live.erase(gone);
      } else {
        const uint64_t iova = (hostile ? random() % 2 : step) * kPage + random() % 2;
        Region region = live.emplace_back(Region{{kPage, iova}, random() % 2 == 0});
        if (hostile && !region.pinned && random() % 2 == 0) region.iova = Region::kAnyIova;
        regions.Add(region);
      }
      if (step % 97 == 0) {
        ASSERT_TRUE(regions.LowerTo({live.begin(), live.end()}));
      }
      uint64_t truth = 0;
      for (const Region& region : live) truth += Regions().BytesWith(region);
      ASSERT_TRUE(hostile ? regions.bytes() >= truth : regions.bytes() == truth) << step;
    }
  }
}

TEST(Regions, ARecountOnlyLowersTheBoundAndOnlyIfItMakesSense) {
  Regions regions;
  for (int i = 0; i < 3; ++i) regions.Add(Pinned(0, kPage));
  regions.Add(Pinned(0, 5 * kPage));
  EXPECT_FALSE(regions.LowerTo(std::vector<Extent>(4))) << "a driver that reports no lengths";
  EXPECT_EQ(regions.bytes(), 8 * kPage);
  EXPECT_TRUE(regions.LowerTo(std::vector<Extent>(9, {kPage})));
  EXPECT_EQ(regions.bytes(), 3 * kPage);
}

TEST(Regions, RemembersOnlySoManyEntries) {
  Regions regions;
  for (uint64_t length = 1; length <= Regions::kMostEntries; ++length) regions.Add({{length}});
  EXPECT_EQ(regions.BytesWith({{1}}), 0);
  EXPECT_EQ(regions.BytesWith({{Regions::kMostEntries + 1}}), UINT64_MAX);
}

TEST(Ledger, AnOnDemandRegionIsFreeUntilItIsGivenAPinnedRange) {
  policy::Policy policy;
  policy[policy::Key::kPinnedMemory] = {.number = kPage};
  Ledger ledger(policy::Layers(policy), false);
  const auto allowed = [&](const test::Wire& wire) {
    return policy.Allows(
        ledger.Charge(Cost::Of(wire.request, true), {gettid(), 0}, policy::Layers(policy), false)
            .at(0));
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
