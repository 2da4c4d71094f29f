// rdmashim-runtime's reading of command lines and specs.
#include <gmock/gmock.h>
#include <sys/sysmacros.h>

#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "oci/runtime_line.h"
#include "oci/spec.h"
#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

using oci::RuntimeLine;
using testing::ElementsAre;
using testing::HasSubstr;

Outcome Runtime(const std::vector<std::string>& words) {
  Launch launch = {.argv = words, .mode = Mode::kNative, .env = {"RDMASHIM_RUNTIME=echo"}};
  launch.argv.insert(launch.argv.begin(), Built("rdmashim-runtime"));
  return Execute(launch);
}

TEST(Runtime, PassesOtherContainersAndSubcommandsThrough) {
  const Scratch bundle;
  std::ignore =
      bundle.Write("config.json", R"({"mounts": null, "annotations": {"rdmashim.policy": "/"},
      "linux": {"devices": [{"path": "/dev/fuse", "type": "c", "major": 10, "minor": 229}]}})");
  EXPECT_EQ(Runtime({"--root", "create", "state", "x"}).out, "--root create state x\n");
  EXPECT_EQ(Runtime({"create", "x", "-b", bundle.path()}).out,
            "create x -b " + bundle.path() + "\n");
  EXPECT_EQ(Runtime({"exec", "-t", "x", "ls", "-p"}).out, "exec -t x ls -p\n");
  EXPECT_EQ(Runtime({"delete", "--force", "x"}).out, "delete --force x\n");
}

TEST(Runtime, RefusesWhatItCannotReadAndLogsWhy) {
  const Scratch bundle;
  const std::string log = bundle.path() + "/log.json";
  for (const std::string& spec :
       std::vector<std::string>{R"({"linux": {"devices": [{"path": "/dev//nvidia99"}]}})",
                                R"({"linux": {"devices": 7}})", "{", "[]", "",
                                std::string(100000, '[') + std::string(100000, ']')}) {
    std::ignore = bundle.Write("config.json", spec);
    const Outcome outcome = Runtime({"--log", log, "run", "--bundle=" + bundle.path(), "x"});
    EXPECT_EQ(outcome.status, 125) << spec.substr(0, 80);
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("cannot")));
  }
  EXPECT_THAT(ReadFile(log), HasSubstr(R"({"level":"error","msg":"rdmashim: cannot)"));
}

TEST(RuntimeLine, FindsTheBundleHoweverItIsSpelt) {
  for (const RuntimeLine::Words& words : std::vector<RuntimeLine::Words>{
           {"--log", "run", "create", "--bundle", "/b", "--pid-file", "p", "id"},
           {"--systemd-cgroup", "create", "-bundle=/b", "--no-pivot", "id"},
           {"create", "id", "-b/b"},
           {"create", "-b", "/other", "-b", "/b", "--", "id"}}) {
    RuntimeLine line(words);
    EXPECT_EQ(line.subcommand() + " " + line.id() + " " + line.Last({"bundle", "b"}),
              "create id /b");
    line.Remove({"bundle", "b"});
    line.Add("bundle", "/new");
    const RuntimeLine::Words edited = line.Command();
    EXPECT_THAT(RuntimeLine({edited.begin() + 1, edited.end()}).Values({"bundle", "b"}),
                ElementsAre("/new"));
  }
}

TEST(OciSpec, LosesItsNodesAndRulesAndNothingElse) {
  const oci::Host host = {{{"/dev/infiniband/uverbs0", makedev(231, 192), 0666, 0, 0},
                           {"/dev/infiniband/uverbs1", makedev(231, 193), 0666, 0, 0}},
                          {sandbox::AllOfMajor(231)}};
  auto spec = oci::OciSpec::Parse(R"({"process": {"env": ["LD_PRELOAD=a.so"]}, "linux": {
      "devices": [{"path": "/renamed", "type": "c", "major": 231, "minor": 192, "fileMode": 8624}],
      "resources": {"devices": [{"allow": false}, {"allow": true, "type": "c", "access": "m"},
                                {"allow": true, "type": "c", "major": 231, "access": "rw"},
                                {"allow": true, "type": "c", "major": 1, "minor": 3}]}}})",
                                  "/b");
  ASSERT_TRUE(spec->HasDevices(host));
  const std::vector<host::HostNode> nodes = spec->Devices(host).value();
  ASSERT_EQ(nodes.size(), 2);
  EXPECT_EQ(nodes[0].mode, 0660);
  spec->RemoveDevices(host);
  spec->Preload();
  EXPECT_FALSE(spec->HasDevices(host));
  EXPECT_EQ(spec->json()["linux"]["resources"]["devices"].size(), 3);
  EXPECT_EQ(spec->json()["process"]["env"][0], "LD_PRELOAD=a.so:/dev/rdmashim/librdmashim.so");
}

TEST(OciSpec, GetsAReadOnlySys) {
  auto spec = oci::OciSpec::Parse(R"({"mounts": [{"type": "sysfs", "options": ["nodev"]}]})", "/b");
  spec->HideInSys({"/sys/x"});
  EXPECT_EQ(spec->json()["mounts"][0]["options"].dump(), R"(["nodev","ro"])");
  EXPECT_EQ(spec->json()["linux"]["maskedPaths"].dump(), R"(["/sys/x"])");
}

std::string FaultOf(const std::string& text) {
  return std::string(oci::OciSpec::Parse(text, "/b").status().message());
}

TEST(OciSpec, RefusesWhatRuntimesWouldReadDifferently) {
  for (const auto& [text, fault] :
       {std::pair(R"({"Linux": {}})", R"(write "linux")"),
        {R"({"linux": {"device\u017f": []}})", R"(write "devices")"},
        {R"({"linux": {"devices": [{"MAJOR": 231}]}})", R"(write "major")"},
        {R"({"linux": {"devices": []}, "linux": {}})", "is repeated"},
        {R"({"process": {"capabilities": {"bounding": [], "Bounding": []}}})", "is repeated"},
        {R"({"annotations": {"a": "1", "a": "2"}})", "is repeated"},
        {R"({"linux\u0000": {}})", "NUL"},
        {R"({"mounts": [{"type": "bind\u0000"}]})", "NUL"}}) {
    EXPECT_THAT(FaultOf(text), testing::HasSubstr(fault)) << text;
  }
  EXPECT_EQ(FaultOf(R"({"annotations": {"Type": "1", "type": "2"}, "linux": {"type": 1}})"), "");
}

TEST(OciSpec, GuardsEveryKeyThatTheSourceUses) {
  const std::string source = ReadFile(Source("oci/spec.cc"));
  const std::regex use(
      R"re((?:Text|Field(?:<.*>)?)\(\w+, "(\w+)"|(?:\[|at\(|contains\()"(\w+)"|"((?:/(?:linux|hooks|mounts))[\w/]*)")re");
  int keys = 0;
  for (std::sregex_iterator it(source.begin(), source.end(), use), end; it != end; ++it) {
    for (const absl::string_view key :
         absl::StrSplit(it->format("$1$2$3"), '/', absl::SkipEmpty())) {
      ++keys;
      EXPECT_NE(FaultOf("{\"" + absl::AsciiStrToUpper(key) + "\": 1}"), "") << key;
    }
  }
  EXPECT_GT(keys, 40);
}

}  // namespace
}  // namespace rdmashim::test
