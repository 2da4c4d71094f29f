#include "policy/hosts.h"

#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "policy/reader.h"
#include "policy/values.h"
#include "tests/support/launch.h"

namespace rdmashim::policy {
namespace {

TEST(HostList, ExpandsAsSlurmDoes) {
  EXPECT_THAT(ExpandHostList("Login,gpu[09-11,7],r[1-2]n[1-2]").value(),
              testing::ElementsAre("login", "gpu09", "gpu10", "gpu11", "gpu7", "r1n1", "r1n2",
                                   "r2n1", "r2n2"));
  for (const char* bad :
       {"", "a,", "a[1", "a[]", "a[2-1]", "a[x]", "a[1-]", "a b", "a/b", "a[1-4000000000]",
        "a[1-999]b[1-999]", "a]", "a[1]]", "a[1,]", "a[0-4294967295]b[0-4294967295]"}) {
    EXPECT_FALSE(ExpandHostList(bad).ok()) << bad;
  }
}

TEST(PolicyLimits, AllHostEntriesShareOneBound) {
  const auto parse = [](size_t last) {
    return ParsePolicy(absl::StrCat("rdma.peers = ['host:a[1-65536]',\n'host:b[1-", last, "]']"),
                       "p");
  };
  EXPECT_TRUE(parse(65536).ok());
  EXPECT_THAT(std::string(parse(65537).status().message()),
              AllOf(testing::StartsWith("p:2:1: "), testing::HasSubstr("at most 131072 nodes'"),
                    testing::HasSubstr("give a prefix")));
}

TEST(PolicyLimits, AcceptTakesAHundredDriverVersions) {
  std::string text = "accept = [";
  for (int i = 0; i < 100; ++i) absl::StrAppend(&text, "'610.", i, "',");
  EXPECT_TRUE(ParsePolicy(text + "]", "").ok());
  EXPECT_THAT(std::string(ParsePolicy(text + "'615']", "").status().message()),
              testing::HasSubstr("at most 100 driver versions"));
}

TEST(HostList, ANameHasAtMost253Letters) {
  EXPECT_TRUE(ExpandHostList(std::string(251, 'a') + "[9-10]").ok());
  EXPECT_FALSE(ExpandHostList(std::string(252, 'a') + "[9-10]").ok());
}

class HostsFile : public testing::Test {
 protected:
  absl::Status Resolve(const std::string& text, std::vector<std::string> entries,
                       const std::optional<std::string>& job_nodes = std::nullopt) {
    peers_ = {.entries = std::move(entries)};
    return AddNamedPeers(peers_, job_nodes, folder_.Write("hosts", text));
  }
  [[nodiscard]] bool Has(const std::string& address) const {
    return peers_.addresses.contains(ParsePrefix(address)->first);
  }

  const test::Scratch folder_;
  Value peers_;
};

TEST_F(HostsFile, GivesTheNamedNodesAddressesAndNoOthers) {
  for (const std::string text :
       {"a1 10.0.0.1 lid:7\na2 10.0.0.2\na3 10.0.0.3 lid:9\na1 fd00::1",
        "\ufeff# nodes\r\nA1\t10.0.0.1, LID:7 FD00::1 # 10.0.0.3\r\n\r\n a2 10.0.0.2\r\n"}) {
    ASSERT_TRUE(Resolve(text, {"host:a[1-2]"}).ok());
    EXPECT_TRUE(Has("10.0.0.1") && Has("10.0.0.2") && Has("fd00::1"));
    EXPECT_FALSE(Has("10.0.0.3"));
    EXPECT_TRUE(peers_.numbers.contains(7));
    EXPECT_FALSE(peers_.numbers.contains(9));
    EXPECT_THAT(std::string(Resolve(text, {"host:a[1-2]", "host:a[4-9]"}).message()),
                testing::HasSubstr("has no line for a4;"));
  }
}

TEST_F(HostsFile, LosesNoLineOfALongFile) {
  std::string text;
  for (int i = 0; i < 20000; ++i) absl::StrAppend(&text, "n", i, " fd00::", absl::Hex(2 * i), "\n");
  ASSERT_TRUE(Resolve(text, {"job", "host:n[10000-19999]"}, "n[0-9999]").ok());
  EXPECT_EQ(peers_.addresses.ranges().size(), 20000);
  EXPECT_THAT(std::string(Resolve(text + "last 10.0.0", {"host:n1"}).message()),
              testing::HasSubstr("/hosts:20001: \"10.0.0\""));
}

TEST_F(HostsFile, ConsecutiveAddressesTakeOneRangeAndAGapStaysOut) {
  ASSERT_TRUE(Resolve("a 10.0.0.255 10.0.1.0 10.0.1.2 lid:1 lid:2 lid:4", {"host:a"}).ok());
  EXPECT_EQ(peers_.addresses.ranges().size(), 2);
  EXPECT_EQ(peers_.numbers.ranges().size(), 2);
  EXPECT_TRUE(Has("10.0.0.255") && Has("10.0.1.0") && Has("10.0.1.2"));
  EXPECT_FALSE(Has("10.0.1.1") || peers_.numbers.contains(3));
}

// Expanding the job's list for each entry would make ten billion names.
TEST_F(HostsFile, RepeatingJobCostsNothing) {
  EXPECT_THAT(std::string(Resolve("n1 10.0.0.1", {100000, "job"}, "n[1-100000]").message()),
              testing::HasSubstr("has no line for n2;"));
}

TEST_F(HostsFile, AnErrorNamesItsLineThoughNoEntryNamesThatNode) {
  for (const std::string& line : std::vector<std::string>{
           "10.0.0.1 a1", "a1 10.0.0.300", "a1 lid:x", "a1 a2", "a[1-2] 10.0.0.1",
           "a1 10.0.0.1\ra2 10.0.0.2", std::string("a1 # \0", 6)}) {
    EXPECT_THAT(std::string(Resolve("ok 10.0.0.9\n" + line, {"host:ok"}).message()),
                testing::HasSubstr("/hosts:2: "))
        << line;
  }
}

TEST_F(HostsFile, NamesAPeerByItsAddressItsLidOrARangeThatHasIt) {
  const HostNames names = HostNames::Read(folder_.Write("hosts",
                                                        "wide 10.0.0.0/24 lid:4-20\n"
                                                        "z 10.0.0.0 10.0.0.7 lid:4 lid:7\n"
                                                        "a 10.0.0.7 fd00::1 lid:15-30\n"))
                              .value();
  for (const auto& [peer, name] : {std::pair("10.0.0.0", "z"),
                                   {"10.0.0.7", "z"},
                                   {"10.0.0.1", "wide"},
                                   {"10.0.0.255", "wide"},
                                   {"fd00::1", "a"},
                                   {"lid:4", "z"},
                                   {"lid:8", "wide"},
                                   {"lid:30", "a"},
                                   {"10.0.1.0", ""},
                                   {"9.0.0.1", ""},
                                   {"lid:3", ""},
                                   {"lid:31", ""},
                                   {"x", ""}}) {
    EXPECT_EQ(names.NameOf(peer), name) << peer;
  }
}

}  // namespace
}  // namespace rdmashim::policy
