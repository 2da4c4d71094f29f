// What a Slurm node's guard is built from.
#include <fcntl.h>
#include <gmock/gmock.h>

#include "base/files.h"
#include "confine/device_rules.h"
#include "slurm/exempt_users.h"
#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

TEST(Guard, ShutsGuardedAndVacantNumbersAndNoOthers) {
  using confine::NumberSpan;
  const host::DeviceNumbers numbers = host::DeviceNumbers::Parse(
      "Character devices:\n  1 mem\n 10 misc\n234 infiniband_verbs\n235 hidraw\n236 nvidia-uvm\n"
      "237 kfd\n510 gdrdrv\n511 nvme\n\nBlock devices:\n240 nvme\n",
      "120 rdma_cm\n121 knem\n229 fuse\n256 dlm\n");
  const std::vector<NumberSpan> spans = confine::ClassifyNumbers(numbers);
  const auto expect = [&](confine::DirectDrivers driver,
                          std::initializer_list<std::pair<unsigned, unsigned>> all) {
    for (const auto& [high, low] : all) {
      const uint32_t key = NumberSpan::KeyOf(makedev(high, low));
      EXPECT_EQ(std::ranges::lower_bound(spans, key, {}, &NumberSpan::last)->driver, driver)
          << high << ":" << low;
    }
  };
  expect(NumberSpan::kShut, {{231, 0}, {231, 1000}, {234, 5}, {195, 255}, {236, 1}, {10, 120}});
  expect(NumberSpan::kShut, {{238, 0}, {240, 0}, {254, 9}, {384, 0}, {509, 0}});
  expect(NumberSpan::kShut, {{10, 0}, {10, 119}, {10, 122}, {10, 127}, {10, 257}});
  expect(NumberSpan::kUnrelated, {{0, 0}, {1, 3}, {136, 70000}, {235, 0}, {511, 1}, {4095, 9}});
  expect(NumberSpan::kUnrelated, {{10, 121}, {10, 200}, {10, 232}, {10, 256}, {261, 0}});
  expect(1U << 2, {{237, 0}});
  expect(1U << 3, {{226, 128}});
  expect(confine::kGdrcopyDriver, {{510, 0}});

  EXPECT_TRUE(numbers.AnyIsVacant(10, -1) && numbers.AnyIsVacant(238, -1));
  EXPECT_FALSE(numbers.AnyIsVacant(10, 200) || numbers.AnyIsVacant(235, -1) ||
               numbers.AnyIsVacant(189, -1));
}

TEST(Guard, ExemptsSystemAccountsAndWhatIsListed) {
  const Scratch folder;
  const std::string passwd = folder.Write("passwd",
                                          "dcgm:x:998:998::/:/usr/sbin/nologin\n"
                                          "old:x:500:500::/home/old:/bin/bash\n"
                                          "left:x:1500:1500::/:/bin/false\n+::::::\n");
  const auto read = [&](const std::string& text) {
    return slurm::ExemptUsers::Read(passwd, folder.Write("list", text));
  };
  const slurm::ExemptUsers good = read("\ufeffnobody 70 # 71\r\n\n80-89");
  EXPECT_TRUE(good.status.ok()) << good.status;
  for (const uid_t user : {0U, 998U, kNobody, 70U, 80U, 89U}) EXPECT_TRUE(good.Has(user)) << user;
  for (const uid_t user : {500U, 1500U, 71U, 79U, 90U}) EXPECT_FALSE(good.Has(user)) << user;

  for (const std::string bad : {"no-such-user", "@no-such-group", "@", "9-8", "-s", "1-", "a,b"}) {
    const slurm::ExemptUsers exempt = read("\n" + bad + " 70");
    EXPECT_THAT(std::string(exempt.status.message()), testing::HasSubstr("list:2: " + bad));
    EXPECT_EQ(exempt.ranges.size(), 2) << bad;
  }
  std::string many;
  for (size_t i = 0; i < slurm::ExemptUsers::kMostRanges; ++i) many += "7 ";
  EXPECT_THAT(std::string(read(many).status.message()), testing::HasSubstr("more than 1000"));
}

TEST(Guard, AListThatIsBeingWrittenExemptsNobody) {
  const Scratch folder;
  const std::string list = folder.Write("list", "70");
  UniqueFd writer(open(list.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  const slurm::ExemptUsers half = slurm::ExemptUsers::Read("/dev/null", list);
  EXPECT_TRUE(absl::IsUnavailable(half.status)) << half.status;
  EXPECT_FALSE(half.Has(70));

  ASSERT_TRUE(WriteAll(writer.get(), "01"));
  writer = UniqueFd();
  EXPECT_TRUE(slurm::ExemptUsers::Read("/dev/null", list).Has(7001));
}

}  // namespace
}  // namespace rdmashim::test
