#include "policy/hosts.h"

#include <gmock/gmock.h>

#include "policy/values.h"

namespace rdmashim::policy {
namespace {

TEST(HostList, ExpandsAsSlurmDoes) {
  EXPECT_THAT(ExpandHostList("Login,gpu[09-11,7],r[1-2]n[1-2]").value(),
              testing::ElementsAre("login", "gpu09", "gpu10", "gpu11", "gpu7", "r1n1", "r1n2",
                                   "r2n1", "r2n2"));
  for (const char* bad : {"", "a,", "a[1", "a[]", "a[2-1]", "a[x]", "a[1-]", "a b", "a/b",
                          "a[1-4000000000]", "a[1-999]b[1-999]"}) {
    EXPECT_FALSE(ExpandHostList(bad).ok()) << bad;
  }
}

TEST(HostsFile, GivesTheNamedNodesAddressesAndNoOthers) {
  for (const std::string text :
       {"a1 10.0.0.1 lid:7\na2 10.0.0.2\na3 10.0.0.3 lid:9\na1 fd00::1",
        "\ufeff# nodes\r\nA1\t10.0.0.1, LID:7 FD00::1 # 10.0.0.3\r\n\r\n a2 10.0.0.2\r\n"}) {
    const Hosts hosts = Hosts::Parse(text, "hosts").value();
    Value peers;
    ASSERT_TRUE(hosts.AddTo(peers, "a[1-2]").ok());
    for (const std::string address : {"10.0.0.1", "10.0.0.2", "fd00::1", "10.0.0.3"}) {
      EXPECT_EQ(peers.addresses.contains(ParsePrefix(address)->first), address != "10.0.0.3")
          << address;
    }
    EXPECT_TRUE(peers.numbers.contains(7));
    EXPECT_FALSE(peers.numbers.contains(9));
    EXPECT_THAT(std::string(hosts.AddTo(peers, "a[1-4]").message()),
                testing::HasSubstr("has no line for a"));
  }
}

TEST(HostsFile, AnErrorNamesItsLine) {
  for (const char* line : {"10.0.0.1 a1", "a1 10.0.0.300", "a1 lid:x", "a1 a2", "a[1-2] 10.0.0.1",
                           "a1 10.0.0.1\ra2 10.0.0.2"}) {
    EXPECT_THAT(
        std::string(Hosts::Parse(std::string("ok 10.0.0.9\n") + line, "hosts").status().message()),
        testing::StartsWith("hosts:2: "))
        << line;
  }
}

}  // namespace
}  // namespace rdmashim::policy
