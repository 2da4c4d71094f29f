#include "broker/rdma/objects/sample.h"

#include <gtest/gtest.h>

namespace rdmashim::broker {
namespace {

TEST(PacketsBetween, CountsAcrossAWrap) {
  EXPECT_EQ(PacketsBetween(5, 5), 0);
  EXPECT_EQ(PacketsBetween(5, 12), 7);
  EXPECT_EQ(PacketsBetween(0xfffffe, 3), 5);
  // A second at 400 Gb/s, in packets of 4 KiB.
  EXPECT_EQ(PacketsBetween(0xf00000, (0xf00000 + 12'200'000) & 0xffffff), 12'200'000);
}

TEST(TimeToWrap, IsShorterThanAStepOnlyOnAFastPort) {
  using namespace std::chrono_literals;
  EXPECT_GT(TimeToWrap(0), 1s);
  EXPECT_GT(TimeToWrap(100), 1s);
  // 2^24 packets of 1,024 bytes take 344 ms at 400 Gb/s.
  EXPECT_GT(TimeToWrap(400), 300ms);
  EXPECT_LT(TimeToWrap(400), 344ms);
}

TEST(PacketsBetween, ARetransmissionIsNoFlood) {
  EXPECT_EQ(PacketsBetween(100, 40), 0);
  EXPECT_EQ(PacketsBetween(3, 0xfffff0), 0);
}

}  // namespace
}  // namespace rdmashim::broker
