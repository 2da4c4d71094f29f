// The keys of [rdma.set], as they are read and combined.
#include "policy/path_settings.h"

#include <gmock/gmock.h>

#include "policy/explain.h"
#include "policy/reader.h"

namespace rdmashim::policy {
namespace {

Layers SettingLayers(const std::string& ceiling, const std::string& job) {
  return Layers({{Layer::Kind::kCeiling, "ceiling", ParsePolicy(ceiling, "").value()},
                 {Layer::Kind::kJob, "job", ParsePolicy(job, "").value()}});
}

std::vector<int> ClassesUnder(const Policy& policy) {
  std::vector<int> used;
  for (const uint8_t asked : {0, 7, 192})
    used.push_back(Mapped(policy[Key::kSetTrafficClass], asked));
  return used;
}

TEST(PathSettings, AValueIsAMapWithOnlyARestAndAMapLeavesWhatItDoesNotList) {
  for (const auto& [text, used] : std::vector<std::pair<std::string, std::vector<int>>>{
           {"106", {106, 106, 106}},
           {"' 0x6a '", {106, 106, 106}},
           {"{ 0 = 106, 192 = 192, other = 32 }", {106, 32, 192}},
           {"{ Other = '32', 0xC0 = 0 }", {32, 32, 0}},
           {"{ 0 = 7, 7 = 0 }", {7, 0, 192}}}) {
    EXPECT_EQ(ClassesUnder(ParsePolicy("rdma.set.traffic_class = " + text, "").value()), used)
        << text;
  }
  const Policy table = ParsePolicy("[rdma.set.traffic_class]\n106 = 32", "").value();
  EXPECT_EQ(MappedWithoutEcn(table[Key::kSetTrafficClass], 104), 32);
  EXPECT_EQ(Mapped(table[Key::kSetTrafficClass], 104), 104);
  // A NIC would take 19 for 3.
  EXPECT_EQ(
      Mapped(ParsePolicy("rdma.set.service_level = {3 = 0}", "").value()[Key::kSetServiceLevel],
             19),
      0);
}

TEST(PathSettings, ABadValueIsToldWhatTheKeyTakes) {
  for (const auto& [text, error] : std::vector<std::pair<std::string, std::string>>{
           {"traffic_class = 256", "a number up to 255"},
           {"service_level = { 0 = 16 }", R"(cannot map "0" to "16"; it takes a number up to 15)"},
           {"traffic_class = { rest = 1 }", "other = 5"},
           {"traffic_class = { 16 = 1, 0x10 = 2 }", "only one entry for 16"},
           {"traffic_class = {}", "or a table"},
           {"traffic_class = [106]", "cannot be a list"},
           {"gid = 3", "an index differs from host to host"},
           {"gid = []", "\"auto\", or a prefix"},
           {"gid = '10.0.0.0/33'", "rdma.set.gid cannot be"},
           {"gid_index = 3", "unknown key"}}) {
    EXPECT_THAT(std::string(ParsePolicy("rdma.set." + text, "").status().message()),
                testing::HasSubstr(error));
  }
}

TEST(PathSettings, TheTopmostLayerThatEnforcesDecides) {
  const std::string own = "rdma.set = { traffic_class = 32, service_level = 1 }";
  const Layers under = SettingLayers("rdma.set.traffic_class = 106", own);
  EXPECT_THAT(ClassesUnder(under.enforced()), testing::Each(106));
  EXPECT_EQ(Mapped(under.enforced()[Key::kSetServiceLevel], 0), 1);
  EXPECT_THAT(Notes(under), testing::Contains(testing::HasSubstr("traffic_class is not as the")));

  const Layers tried = SettingLayers("mode = 'audit'\nrdma.set.traffic_class = 106", own);
  EXPECT_THAT(ClassesUnder(tried.enforced()), testing::Each(32));
  EXPECT_THAT(ClassesUnder(tried.combined()), testing::Each(106));
  EXPECT_THAT(Notes(tried), testing::Contains(testing::HasSubstr("is only logged")));
}

TEST(PathSettings, ALayerThatOnlyAuditsJudgesWhatItWouldHaveSet) {
  const std::string rules = "rdma.traffic_classes = 106\n";
  const std::string tried = "mode = 'audit'\n" + rules;
  const Need asked = {.key = Key::kTrafficClasses, .value = 0};
  EXPECT_FALSE(SettingLayers(tried, "").Allows(asked));
  EXPECT_TRUE(SettingLayers(tried + "rdma.set.traffic_class = 106", "").Allows(asked));
  EXPECT_TRUE(SettingLayers(tried + "rdma.set.traffic_class = 106", rules).Refuses(asked));
}

TEST(PathSettings, EachShutsUnconnectedQpsUnlessTheyAreNamedAndCheckSaysSo) {
  const Need datagrams = {.key = Key::kQpTypes, .value = kUd};
  const verbs::Vendor writing = {.name = "",
                                 .library_writes = verbs::LibraryWrites::kDatagramPaths};
  for (const std::string key : {"gid = 'auto'", "traffic_class = 1", "service_level = 1"}) {
    const Layers shut = SettingLayers("", "rdma.set." + key);
    EXPECT_THAT(Explain(shut, datagrams), testing::HasSubstr("round the policy's path settings"));
    EXPECT_TRUE(shut.Refuses(datagrams));
    EXPECT_FALSE(KeepsHostIndexes(shut, writing));
    const Layers named = SettingLayers("", "rdma.qp_types = ['rc', 'ud']\nrdma.set." + key);
    EXPECT_TRUE(named.Allows(datagrams));
    EXPECT_TRUE(KeepsHostIndexes(named, writing));
    EXPECT_FALSE(KeepsHostIndexes(named, {.name = ""}));
    EXPECT_THAT(Notes(named), testing::Contains(testing::HasSubstr("for connected QPs only")));
  }
  EXPECT_THAT(Notes(SettingLayers("rdma.traffic_classes = 0", "rdma.set.traffic_class = {1 = 9}")),
              testing::Contains(testing::HasSubstr("gives 9, which rdma.traffic_classes refuses")));
}

}  // namespace
}  // namespace rdmashim::policy
