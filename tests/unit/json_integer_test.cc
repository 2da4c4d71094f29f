// Numbers in other people's JSON are read exactly, or refused.
#include "base/json_integer.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/sysmacros.h>

#include "oci/spec.h"
#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

template <typename T>
T Read(const char* text) {
  return IntegerIn<T>(json::parse(text), "n");
}

TEST(JsonInteger, TakesTheWholeRangeOfItsTypeAndNothingElse) {
  EXPECT_EQ(Read<int32_t>("-2147483648"), INT32_MIN);
  EXPECT_EQ(Read<int32_t>("2147483647"), INT32_MAX);
  EXPECT_EQ(Read<uint64_t>("18446744073709551615"), UINT64_MAX);
  for (const char* text : {"-2147483649", "2147483648", "1e100", "1.5", "true", "\"1\"", "null"}) {
    EXPECT_THROW(Read<int32_t>(text), json::exception) << text;
  }
  EXPECT_THROW(Read<uint64_t>("-1"), json::exception);
  EXPECT_THROW(Read<uint64_t>("18446744073709551616"), json::exception);
}

// In 32 bits, 4294967527 is 231: the major number of uverbs.
constexpr std::array kMisfits = {"1e100", "1.5", "4294967527", "18446744073709551615"};

TEST(JsonInteger, ANodeWhoseNumberDoesNotFitIsRefused) {
  const Scratch bundle;
  const auto create = [&](const std::string& number) {
    std::ignore = bundle.Write(
        "config.json",
        R"({"linux": {"devices": [{"path": "/x", "type": "c", "major": )" + number + "}]}}");
    return Execute({.argv = {Built("rdmashim-runtime"), "create", "-b", bundle.path(), "x"},
                    .mode = Mode::kNative,
                    .env = {"RDMASHIM_RUNTIME=true"}});
  };
  EXPECT_EQ(create("1").status, 0);
  for (const char* number : kMisfits) {
    const Outcome outcome = create(number);
    EXPECT_EQ(outcome.status, 125) << number;
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("major must be a whole number")));
  }
}

TEST(JsonInteger, ACgroupRuleWhoseNumberDoesNotFitIsRefused) {
  const oci::Host host = {{{"/dev/infiniband/uverbs0", makedev(231, 192), 0666, 0, 0}},
                          {confine::AllOfMajor(231)}};
  const auto grants = [&](const std::string& number) {
    const std::string text =
        R"({"linux": {"resources": {"devices": [{"allow": true, "major": )" + number + "}]}}}";
    return oci::OciSpec::Parse(text, "/b").value().HasDevices(host);
  };
  EXPECT_FALSE(grants("1"));
  EXPECT_TRUE(grants("231"));
  EXPECT_TRUE(grants("-1"));
  for (const char* number : kMisfits) EXPECT_THROW(grants(number), json::exception) << number;
}

TEST(JsonInteger, AHookWhosePidDoesNotFitFails) {
  const Scratch folder;
  const auto hook = [&](const std::string& number) {
    const std::string state = folder.Write("state", R"({"pid": )" + number + "}");
    return Execute({.argv = {Built("rdmashim-runtime"), "rdmashim-hook", folder.path()},
                    .mode = Mode::kNative,
                    .before_exec = [&] { dup2(open(state.c_str(), O_RDONLY), STDIN_FILENO); }});
  };
  // One that fits gets as far as the broker, and there is none.
  EXPECT_THAT(hook("1").Messages(), ElementsAre(HasSubstr("broker has died")));
  for (const char* number : kMisfits) {
    const Outcome outcome = hook(number);
    EXPECT_EQ(outcome.status, 125) << number;
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("pid must be a whole number")));
  }
}

TEST(JsonInteger, AnAuditRecordWithACountThatDoesNotFitIsUnreadable) {
  const Scratch folder;
  std::string log;
  for (const std::string count : {"2", "1e100", "-1"}) {
    log += R"({"needs": [], "verdict": "allowed", "count": )" + count + "}\n";
    log += R"({"lost": )" + count + "}\n";
  }
  const Outcome outcome = Execute({.argv = {Built("rdmashim"), "check", folder.Write("p", ""),
                                            "--json", "--against", folder.Write("log", log)},
                                   .mode = Mode::kNative});
  const json replay = json::parse(outcome.out).at("against");
  EXPECT_EQ(replay.at("commands"), 2);
  EXPECT_EQ(replay.at("lost"), 2);
  EXPECT_EQ(replay.at("unreadable_lines"), json({3, 4, 5, 6}));
}

}  // namespace
}  // namespace rdmashim::test
