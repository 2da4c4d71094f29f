// The shape of the built files and of the source tree.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/str_split.h"
#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> WordsOf(const std::string& command) {
  return absl::StrSplit(Shell(command), absl::ByAnyChar(" \n"), absl::SkipEmpty());
}

std::vector<std::string> Needed(const std::string& name) {
  return WordsOf("objdump -p '" + Built(name) + "' | awk '$1 == \"NEEDED\" {print $2}'");
}

std::vector<std::string> Symbols(const std::string& which) {
  return WordsOf("nm -D " + which + " '" + Built("librdmashim.so") + "' | sed 's/.* //; s/@.*//'");
}

TEST(BuiltFiles, NeedNoLibraryButLibc) {
  EXPECT_THAT(Needed("librdmashim.so"), ElementsAre("libc.so.6"));
  EXPECT_THAT(Needed("rdmashim"), IsEmpty());
  EXPECT_THAT(Needed("rdmashim-runtime"), IsEmpty());
}

TEST(BuiltFiles, TheShimExportsOnlyFunctionsOfLibc) {
  const std::vector<std::string> libc = WordsOf(
      "nm -D --defined-only $(ldd /bin/sh | awk '/libc.so/ {print $3}') | sed 's/.* //; s/@.*//'");
  const std::vector<std::string> exported = Symbols("--defined-only");
  EXPECT_THAT(exported, testing::Contains("ioctl"));
  for (const std::string& name : exported)
    EXPECT_NE(std::ranges::find(libc, name), libc.end()) << name;
}

TEST(BuiltFiles, TheShimNeitherAllocatesNorLocks) {
  EXPECT_THAT(Symbols("--undefined-only"),
              testing::Each(Not(testing::ContainsRegex("alloc|^free|^_Z|mutex|strdup|cxa_guard"))));
}

TEST(SourceTree, FoldersUseOnlyThoseBelowThem) {
  const std::set<std::string> below_broker = {"protocol", "verbs",         "dmabuf",
                                              "policy",   "sysfs_overlay", "sandbox"};
  std::map<std::string, std::set<std::string>> may_use = {
      {"protocol", {}},
      {"verbs", {}},
      {"sysfs_overlay", {}},
      {"dmabuf", {}},
      {"policy", {"verbs", "dmabuf"}},
      {"sandbox", {"protocol", "verbs", "dmabuf"}},
      {"broker", below_broker},
      {"libshim", below_broker},
      {"cli", below_broker},
  };
  may_use["cli"].insert("broker");
  for (const auto& [folder, allowed] : may_use) {
    const std::vector<std::string> used =
        WordsOf("sed -n 's|^#include \"\\([a-z_]*\\)/.*|\\1|p' '" + Source(folder) + "'/*");
    EXPECT_THAT(used, Not(IsEmpty()));
    for (const std::string& other : used) {
      EXPECT_TRUE(other == folder || other == "absl" || allowed.contains(other))
          << folder << " uses " << other;
    }
  }
}

Outcome Runtime(const std::vector<std::string>& words) {
  Launch launch = {.argv = words, .mode = Mode::kNative, .env = {"RDMASHIM_RUNTIME=echo"}};
  launch.argv.insert(launch.argv.begin(), Built("rdmashim-runtime"));
  return Execute(launch);
}

TEST(Runtime, PassesAContainerWithoutDevicesThrough) {
  const Scratch bundle;
  std::ignore = bundle.Write("config.json", R"({"linux": {"devices": [{"path": "/dev/fuse"}]}})");
  EXPECT_EQ(Runtime({"--root", "create", "state", "x"}).out, "--root create state x\n");
  EXPECT_EQ(Runtime({"create", "-b", bundle.path(), "x"}).out,
            "create -b " + bundle.path() + " x\n");
}

TEST(Runtime, RefusesAContainerThatItWouldLeaveUnconfined) {
  const Scratch bundle;
  for (const char* spec : {R"({"linux": {"devices": [{"path": "/dev/infiniband/uverbs0"}]}})",
                           R"({"mounts": [{"source": "/dev//nvidia0"}]})",
                           R"({"mounts": [{"source": "/dev"}]})", R"({"mounts": [7]})", "{"}) {
    std::ignore = bundle.Write("config.json", spec);
    const Outcome outcome = Runtime({"--root", "/run/x", "run", "--bundle=" + bundle.path(), "x"});
    EXPECT_EQ(outcome.status, 125) << spec;
    EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("cannot")));
  }
}

}  // namespace
}  // namespace rdmashim::test
