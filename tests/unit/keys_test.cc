// What must hold for every row of the table of keys, and so for each key that is added.
#include "policy/keys.h"

#include <gmock/gmock.h>

#include <map>

#include "policy/explain.h"
#include "policy/layers.h"
#include "policy/learner.h"
#include "policy/reader.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

using testing::HasSubstr;

Policy PolicyOf(const std::string& text) { return ParsePolicy(text, "p.toml").value(); }

class EachRule : public testing::TestWithParam<Key> {
 protected:
  static const KeyRow& row() { return RowOf(GetParam()); }

  // The value of some need under the key, and TOML for a policy that allows it or does not.
  const std::string value_ = std::map<Type, std::string>{
      {Type::kDeviceNames, "mlx5_0"},
      {Type::kGpuIds, "3"},
      {Type::kWords, row().syntax.words.empty() ? "" : row().syntax.words.back().name.c_str()},
      {Type::kPeers, "192.0.2.7"},
      {Type::kAddresses, "fd00::7"},
      {Type::kPkeys, "0x8001"},
      {Type::kNumbers, "3"},
      {Type::kHexNumbers, "0x3"},
      {Type::kSwitch, "true"},
      {Type::kLevel, "vetted"},
      {Type::kMostObjects, "3"},
      {Type::kMostBytes, "8KiB"}}.at(row().syntax.type);
  const Need need_ = ParseNeed(NameOf(GetParam()), value_).value();
  const std::string allowing_ = NameOf(GetParam()) + " = '" + value_ + "'";
  const std::string refusing_ = NameOf(GetParam()) + " = " +
                                (TypeOf(GetParam()).form == Form::kList ? "[]"
                                 : row().IsLimit()                      ? "0"
                                                                        : "false");
};

std::vector<Key> RulesOfTheFile() {
  std::vector<Key> keys;
  for (const KeyRow& row : kKeys) {
    if (row.IsRule() && !row.IsFixed()) keys.push_back(row.key);
  }
  return keys;
}

INSTANTIATE_TEST_SUITE_P(, EachRule, testing::ValuesIn(RulesOfTheFile()), [](const auto& info) {
  std::string name = NameOf(info.param);
  std::ranges::replace(name, '.', '_');
  return name;
});

TEST_P(EachRule, IsReadEnforcedExplainedBoundedAndLearnt) {
  EXPECT_EQ(ValueOf(need_), value_);
  EXPECT_TRUE(PolicyOf(allowing_).Allows(need_));
  EXPECT_FALSE(PolicyOf(refusing_).Allows(need_));
  EXPECT_THAT(Explain(Layers(PolicyOf(refusing_)), need_), HasSubstr(NameOf(GetParam())));

  const auto under = [](const std::string& job, const std::string& ceiling) {
    return Layers(
        {{Layer::Kind::kCeiling, "", PolicyOf(ceiling)}, {Layer::Kind::kJob, "", PolicyOf(job)}});
  };
  EXPECT_TRUE(under(allowing_, allowing_).Allows(need_));
  EXPECT_FALSE(under(refusing_, allowing_).Allows(need_));
  EXPECT_FALSE(under(allowing_, "mode = 'audit'\n" + refusing_).Refuses(need_));
  for (const std::string& job : {allowing_, std::string()}) {
    const Layers bounded = under(job, refusing_);
    EXPECT_TRUE(bounded.Refuses(need_));
    EXPECT_THAT(Explain(bounded, need_), HasSubstr("of the site's ceiling"));
    // The shim, the view and the filter read the value itself, and never ask the layers.
    if (row().combine == Combine::kIntersect ||
        (row().combine == Combine::kInherit && job.empty())) {
      EXPECT_FALSE(bounded.enforced().Allows(need_));
    }
  }

  Learner learner;
  EXPECT_EQ(PolicyOf(learner.Write()).Allows(need_), row().learn == Learn::kNothing);
  learner.Add(need_);
  EXPECT_TRUE(PolicyOf(learner.Write()).Allows(need_));
}

TEST(Keys, TheShimsRulesAgreeWithThePolicy) {
  for (const char* text : {"", "rdma = {qp_types = 'ud', remote_access = 'read', devx = true}",
                           "rdma = {rdma_cm = false, flow_steering = true}\ngpu.dmabuf = false"}) {
    const Policy policy = PolicyOf(text);
    for (const Key key : {Key::kQpTypes, Key::kRemoteAccess, Key::kRdmaCm, Key::kDevx,
                          Key::kFlowSteering, Key::kDmabuf}) {
      for (const Word& word : RowOf(key).syntax.words) {
        const Need need = {.key = key, .value = word.value};
        EXPECT_EQ(policy.ToRequestRules().Allows(need), policy.Allows(need)) << NameOf(key) << text;
      }
    }
  }
}

TEST(Keys, AFixedRuleIsNoKeyOfTheFileAndNoSettingIsANeed) {
  for (const KeyRow& row : kKeys) {
    EXPECT_TRUE(row.combine != Combine::kIntersect || TypeOf(row.key).intersect != nullptr)
        << row.name;
    if (row.IsFixed()) {
      EXPECT_THAT(std::string(ParsePolicy(NameOf(row.key) + " = true", "").status().message()),
                  HasSubstr("unknown key"));
      EXPECT_FALSE(Policy().Allows({.key = row.key}));
    } else if (!row.IsRule()) {
      EXPECT_FALSE(ParseNeed(NameOf(row.key), "1"));
    }
  }
}

}  // namespace
}  // namespace rdmashim::policy
