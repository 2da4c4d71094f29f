#include "policy/reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "policy/explain.h"
#include "policy/learner.h"
#include "policy/types.h"
#include "tests/support/launch.h"

namespace rdmashim::policy {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Policy Parse(const std::string& text) {
  const absl::StatusOr<Policy> policy = ParsePolicy(text, "p.toml");
  EXPECT_TRUE(policy.ok()) << policy.status() << "\n" << text.substr(0, 300);
  return policy.value_or(Policy{});
}

std::string ErrorIn(const std::string& text) {
  return std::string(ParsePolicy(text, "p.toml").status().message());
}

bool Allows(const Policy& policy, const std::string& key, const std::string& value) {
  return policy.Allows(ParseNeed("rdma." + key, value).value());
}

TEST(Reader, AnEmptyFileIsTheDefaultPolicy) {
  const Policy policy = Parse("");
  for (const auto& [key, value] : {std::pair("devices", "any"),
                                   {"qp_types", "ud"},
                                   {"qp_types", "driver"},
                                   {"remote_access", "atomic"},
                                   {"peers", "lid:3"},
                                   {"rdma_cm", "true"},
                                   {"limits.qps", "1000000"}}) {
    EXPECT_TRUE(Allows(policy, key, value)) << key;
  }
  EXPECT_FALSE(Allows(policy, "qp_types", "raw_packet") || Allows(policy, "devx", "true") ||
               Allows(policy, "flow_steering", "true"));
  EXPECT_THAT(Notes(Layers(policy)), IsEmpty());
}

constexpr const char* kClean = R"(version = 1
mode = "audit"
[rdma]
devices = ["mlx5_*", "0000:17:00.0"]
qp_types = ["rc"]
remote_access = ["read", "atomic"]
peers = ["self", "10.20.0.0/16", "192.0.2.7/32", "fd00::/8", "lid:1-48"]
sources = ["10.20.3.0/24"]
pkeys = [0x8001]
traffic_classes = [0, 106]
service_levels = [3]
rdma_cm = false
devx = true
[rdma.limits]
pinned_memory = "64GiB"
qps = 4096
[audit]
file = "syslog"
record = "all"
)";

void ExpectCleanMeaning(const Policy& policy) {
  struct Case {
    const char* key;
    const char* allowed;
    const char* refused;
  };
  for (const Case& one : std::vector<Case>{{"devices", "mlx5_7", "efa_0"},
                                           {"qp_types", "rc", "uc"},
                                           {"remote_access", "atomic", "write"},
                                           {"peers", "10.20.255.255", "10.21.0.0"},
                                           {"peers", "10.20.0.0", "10.19.255.255"},
                                           {"peers", "192.0.2.7", "192.0.2.8"},
                                           {"peers", "fdff::1", "fe00::"},
                                           {"peers", "lid:48", "lid:49"},
                                           {"sources", "10.20.3.9", "10.20.4.9"},
                                           {"pkeys", "0x0001", "0x8002"},
                                           {"traffic_classes", "106", "107"},
                                           {"service_levels", "3", "0"},
                                           {"limits.pinned_memory", "68719476736", "68719476737"},
                                           {"limits.qps", "4096", "4097"}}) {
    EXPECT_TRUE(Allows(policy, one.key, one.allowed)) << one.key << " " << one.allowed;
    EXPECT_FALSE(Allows(policy, one.key, one.refused)) << one.key << " " << one.refused;
  }
  EXPECT_TRUE(policy.Allows({.key = Key::kDevices, .device = "x", .pci_address = "0000:17:00.0"}));
  EXPECT_TRUE(policy.Allows({.key = Key::kPeers, .value = 99, .self = true}));
  EXPECT_TRUE(!policy.enforce() && !policy.ToRequestRules().rdma_cm &&
              policy.ToRequestRules().devx && policy.audit_all());
  EXPECT_EQ(policy.audit_file(), kSyslog);
}

TEST(Reader, ReadsEachKey) { ExpectCleanMeaning(Parse(kClean)); }

TEST(Reader, TakesTheFileAsPeopleWriteIt) {
  ExpectCleanMeaning(Parse(std::string("\xef\xbb\xbf") + kClean));
  for (const auto& [clean, written] :
       std::vector<std::pair<std::string, std::string>>{{"\n", "\r\n"},
                                                        {"\"audit\"", "\"Audit\""},
                                                        {"[\"rc\"]", "\"RC\""},
                                                        {"\"self\"", "\" Self \""},
                                                        {"lid:1-48", "LID: 1 - 0x30"},
                                                        {"fd00", "FD00"},
                                                        {"7/32", "7"},
                                                        {"0000:17", "17"},
                                                        {"[0x8001]", "\"0x8001\""},
                                                        {"[3]", "3"},
                                                        {"4096", "\"4096\""},
                                                        {"true", "\"True\""},
                                                        {"syslog", "SYSLOG"},
                                                        {"64GiB", "64g"},
                                                        {"64GiB", "64 gib"},
                                                        {"64GiB", "64Gi"},
                                                        {"64GiB", "65536M"},
                                                        {"\"64GiB\"", "68719476736"}}) {
    SCOPED_TRACE(written);
    ExpectCleanMeaning(Parse(absl::StrReplaceAll(kClean, {{clean, written}})));
  }
}

TEST(Reader, SizesMeanWhatTheirUnitsSay) {
  const auto size = [](const std::string& text) {
    return Parse("rdma.limits.pinned_memory = '" + text + "'").Limit(verbs::Resource::kPinnedBytes);
  };
  EXPECT_EQ(size("64 GB"), 64'000'000'000);
  EXPECT_EQ(size("1.5k"), 1536);
  EXPECT_EQ(size("0"), 0);
  for (const char* bad :
       {"", "g", "-1g", "1,5g", "1.500g", "1.5", "64 gigs", "9000000P", "1.2.3g", "0x10"}) {
    EXPECT_THAT(ErrorIn(absl::StrCat("rdma.limits.pinned_memory = '", bad, "'")),
                HasSubstr("a size such as"))
        << bad;
  }
}

TEST(Reader, AnErrorSaysWhereAndWhat) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"version = 2", "p.toml:1:11: version cannot be \"2\"; it takes 1"},
           {"[rdma]\nremote_access = ['read', 'all']",
            "p.toml:2:26: rdma.remote_access cannot be \"all\"; it takes \"read\""},
           {"[rdma]\n  peer = []", "p.toml:2:3: unknown key rdma.peer; the nearest is rdma.peers"},
           {"[rdma]\nqps = 1", "the nearest is rdma.limits.qps"},
           {"[RDMA]", "the nearest is rdma"},
           {"[rdma.limit]", "the nearest is rdma.limits"},
           {"'rdma.devx' = true", "unknown key"},
           {"é = 1", ":1:1: "},
           {"gpu.device = 0", "the nearest is gpu.devices"},
           {"rdma = 1", "write [rdma]"},
           {"rdma.devices = [0]", "quoted names"},
           {"rdma.devices = [['a']]", "cannot be a list"},
           {"rdma.limits.pds = -1", "a whole number"},
           {"rdma.limits.pds = 1.5", "a whole number"},
           {"rdma.service_levels = [16]", "from 0 to 15"},
           {"rdma.peers = ['10.20.3.7/16']", "the network, \"10.20.0.0/16\", or the one address"},
           {"rdma.peers = ['10.0.0.0/33']", "addresses or prefixes"},
           {"rdma.peers = ['node7']", "addresses or prefixes"},
           {"rdma.peers = ['lid:9-3']", "LIDs up to"},
           {"rdma.sources = ['self']", "addresses or prefixes"},
           {"rdma.devx = 'yes'", "\"true\", \"false\""},
           {"audit.record = 'all'", "p.toml:1:16: audit.record has nowhere to write"},
           {"audit.file = true", "a path"},
           {"a = ", "p.toml:1:"},
           {std::string("\xff\xfe[\0r\0", 6), "UTF-16; save it as UTF-8"},
           {std::string("\0[\0r", 4), "UTF-16"}}) {
    EXPECT_THAT(ErrorIn(text), HasSubstr(message)) << text;
  }
}

TEST(Reader, RefusesAbsurdNesting) {
  const auto repeat = [](const std::string& piece) {
    std::string text;
    while (text.size() < 1'000'000) text += piece;
    return text;
  };
  EXPECT_THAT(ErrorIn("a = " + repeat("[")), HasSubstr("nested"));
  EXPECT_THAT(ErrorIn("a = " + repeat("{a=")), HasSubstr("nested"));
  EXPECT_THAT(ErrorIn(repeat("a.") + "a = 1"), HasSubstr("nested"));
  EXPECT_THAT(ErrorIn("[" + repeat("','.") + "a]"), HasSubstr("nested"));
}

TEST(Reader, TenThousandPrefixesAreOrdinary) {
  std::string text = "rdma.peers = [";
  for (int i = 0; i < 10000; ++i) {
    absl::StrAppend(&text, "'10.", i / 128, ".", i % 128 * 2, ".0/24', ");
  }
  const Policy policy = Parse(text + "'10.3.0.0/16', '10.3.4.0/25']");
  EXPECT_TRUE(Allows(policy, "peers", "10.78.30.1") && Allows(policy, "peers", "10.3.5.1"));
  EXPECT_FALSE(Allows(policy, "peers", "10.78.31.1"));
}

TEST(Reader, APathRuleTurnsOffTheQpTypesThatDefeatIt) {
  for (const std::string rule :
       {"peers = []", "sources = []", "traffic_classes = 0", "service_levels = 0"}) {
    const Policy implied = Parse("rdma." + rule);
    EXPECT_TRUE(Allows(implied, "qp_types", "rc") && Allows(implied, "qp_types", "xrc"));
    EXPECT_FALSE(Allows(implied, "qp_types", "ud") || Allows(implied, "qp_types", "driver"));
    EXPECT_THAT(Notes(Layers(implied)), ElementsAre(HasSubstr("\"ud\", \"driver\" QPs are off")));

    const Policy set_in_file = Parse("rdma.qp_types = ['ud']\nrdma." + rule);
    EXPECT_TRUE(Allows(set_in_file, "qp_types", "ud"));
    EXPECT_THAT(Notes(Layers(set_in_file)), ElementsAre(HasSubstr("connected QPs only")));
  }
  EXPECT_TRUE(Allows(Parse("rdma.pkeys = 1"), "qp_types", "ud"))
      << "a QP's partition is set by command";
}

TEST(Docs, EveryPolicyInThemIsValid) {
  for (const char* page : {"README.md", "docs/policy.md", "docs/audit.md"}) {
    const std::vector<std::string> pieces =
        absl::StrSplit(test::ReadFile(test::Source(page)), "```toml\n");
    EXPECT_GT(pieces.size(), 1) << page;
    for (size_t i = 1; i < pieces.size(); ++i) Parse(pieces[i].substr(0, pieces[i].find("```")));
  }
}

TEST(Docs, TheReferenceHasEveryKey) {
  const std::string page = test::ReadFile(test::Source("docs/policy.md"));
  for (const KeyRow& row : kKeys) {
    if (row.IsFixed()) continue;
    const std::string name = "`" + std::string(row.short_name()) + "`";
    EXPECT_THAT(page, HasSubstr(row.IsLimit() ? name : "| " + name + " |"));
  }
}

TEST(Docs, EveryReadyPolicyIsValidAndSaysWhatItWasTestedWith) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(test::Source("examples/policies"))) {
    const std::string text = test::ReadFile(file.path());
    EXPECT_TRUE(Parse(text).enforce());
    EXPECT_THAT(text, HasSubstr("# Tested with:")) << file;
    ++count;
  }
  EXPECT_EQ(count, 5);
}

TEST(Learner, WritesWhatWasNeededAndNoProbe) {
  Learner learner;
  const std::vector<std::pair<std::string, std::string>> used = {
      {"devices", "odd\"[na*me"}, {"qp_types", "rc"},
      {"peers", "10.0.0.1"},      {"peers", "lid:4"},
      {"pkeys", "0xffff"},        {"limits.qps", "3"},
      {"limits.qps", "2"},        {"limits.pinned_memory", "8KiB"}};
  for (const auto& [key, value] : used) learner.Add(ParseNeed("rdma." + key, value).value());
  learner.Add({.key = Key::kDevx, .value = 1, .probe = true});
  learner.Add({.key = Key::kDevices, .device = "looked_at", .probe = true});

  const Policy policy = Parse(learner.Write());
  for (const auto& [key, value] : used) EXPECT_TRUE(Allows(policy, key, value)) << key;
  for (const auto& [key, value] : {std::pair("devices", "looked_at"),
                                   {"devices", "odd\"[naXme"},
                                   {"devx", "true"},
                                   {"qp_types", "ud"},
                                   {"peers", "10.0.0.2"},
                                   {"limits.qps", "4"},
                                   {"limits.ahs", "1"},
                                   {"remote_access", "read"}}) {
    EXPECT_FALSE(Allows(policy, key, value)) << key;
  }
  EXPECT_THAT(std::vector<std::string>(absl::StrSplit(learner.Write(), '\n')),
              Contains(testing::StartsWith("# ")));
}

TEST(Reader, RefusesANumberThatCanBeReadInTwoWays) {
  for (const auto& [text, shown] : {std::pair("0x8001", "0x8001"),
                                    {"'0x8001'", "0x8001"},
                                    {"32769", "0x8001"},
                                    {"'32769'", "0x8001"},
                                    {"'1'", "0x0001"},
                                    {"127", "0x007f"},
                                    {"0x1f41", "0x1f41"}}) {
    EXPECT_THAT(Parse(std::string("rdma.pkeys = ") + text)[Key::kPkeys].entries,
                ElementsAre(shown));
  }
  for (const auto& [text, remedy] : {std::pair("rdma.pkeys = ['8001']", "write 0x8001"),
                                     {"rdma.pkeys = 8001", "or 0x1f41 if it is decimal"},
                                     {"rdma.pkeys = '0010'", "write 0x0010"},
                                     {"rdma.pkeys = 'ffff'", "write 0xffff"},
                                     {"rdma.limits.pinned_memory = '1.024MB'", "1024 or 1.0240"}}) {
    EXPECT_THAT(std::string(ParsePolicy(text, "").status().message()), HasSubstr(remedy));
  }
  for (const auto& [text, mebibytes] :
       {std::pair("0.125GiB", 128), {".5g", 512}, {"1.125GiB", 1152}, {"1.0625 GiB", 1088}}) {
    EXPECT_EQ(
        Parse(std::string("rdma.limits.pinned_memory = '") + text + "'")[Key::kPinnedMemory].number,
        uint64_t{1024} * 1024 * mebibytes);
  }
}

TEST(Reader, ANodesNameOrABareNumberIsNoAddress) {
  for (const char* entry : {"'gpu01'", "'c001'", "'db1'", "7", "'ffff/16'"}) {
    EXPECT_THAT(ErrorIn(absl::StrCat("rdma.sources = ", entry)),
                HasSubstr("addresses or prefixes"));
    EXPECT_THAT(ErrorIn(absl::StrCat("rdma.peers = ", entry)), HasSubstr("addresses or prefixes"));
  }
  EXPECT_THAT(ErrorIn("rdma.peers = 'a100'"), HasSubstr("\"host:NAME\" for a node; \"lid:N\""));
}

TEST(Reader, OnlyAKeysDotsCountAsNesting) {
  std::string names = "host:n";
  std::string key = "k";
  for (int i = 0; i < 100'000; ++i) key += ".k";
  for (int i = 0; i < 2000; ++i) absl::StrAppend(&names, ",gpu", i, ".hpc.test");
  for (const char* quote : {"'", "\"", "'''", "\"\"\""})
    Parse(absl::StrCat("rdma.peers = [", quote, names, quote, "] # ", names));
  for (const char* value :
       {R"('\')", R"("\"")", R"("\\")", R"("""a"""")", "'''\n'\"'''", "'#'", "''"}) {
    EXPECT_THAT(ErrorIn(absl::StrCat("# it's\nx = {a = ", value, ", ", key, " = 1}")),
                HasSubstr("absurdly deep"))
        << value;
  }
}

}  // namespace
}  // namespace rdmashim::policy
