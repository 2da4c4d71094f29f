// gpu.extra_controls and gpu.extra_classes, on the stand-in.
#include <gmock/gmock.h>

#include "tests/guest/bundle.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kBoth = "gpu = {extra_controls = [0x20800a4c], extra_classes = 0xabcd}\n";

// Prints the status of a control and of a class that the tables lack.
Words Program() {
  return {"python3", "-Sc", R"(
import fcntl, os, struct
gpu, control = (os.open(path, os.O_RDWR) for path in ("/dev/nvidia0", "/dev/nvidiactl"))
def call(number, *words):
    argument = struct.pack("8I", *words, 0, 0, 0, 0)
    return struct.unpack("8I", fcntl.ioctl(control, 0xc0204600 | number, argument))
client = call(0x2b, 0, 0, 0, 0x41)[2]
print(*(hex(call(*words)[7]) for words in ((0x2a, client, client, 0x20800a4c, 0),
                                           (0x2b, client, client, 1, 0xabcd)))))"};
}

Outcome Under(const std::string& policy) { return Execute({.argv = Program(), .policy = policy}); }

TEST(GpuExtraRows, ARefusalNamesTheKeyThatAllowsIt) {
  const StandIns hardware;
  for (const char* policy : {"version = 1", "mode = 'audit'",
                             "gpu = {extra_controls = 0xabcd, extra_classes = 0x20800a4c}"}) {
    const Outcome refused = Under(policy);
    EXPECT_EQ(refused.out, "0x56 0x22\n");
    EXPECT_THAT(refused.Messages(),
                ElementsAre(AllOf(HasSubstr("lack 0x20800a4c"), HasSubstr("gpu.extra_controls")),
                            AllOf(HasSubstr("lack 0xabcd"), HasSubstr("gpu.extra_classes"))));
  }
  const Outcome allowed = Under(kBoth);
  EXPECT_EQ(allowed.out + allowed.err, "0x0 0x0\n");
}

TEST(GpuExtraRows, EachKeyWorksUnderStrict) {
  const StandIns hardware;
  const Outcome control = Under("gpu = {strict = true, extra_controls = 0x20800a4c}");
  EXPECT_EQ(control.out, "0x0 0x22\n");
  EXPECT_THAT(control.Messages(), ElementsAre(HasSubstr("gpu.extra_classes")));
  EXPECT_EQ(Under("gpu = {strict = true, extra_classes = 0xabcd}").out, "0x56 0x0\n");
}

TEST(GpuExtraRows, AJobHasOnlyThoseThatTheCeilingLists) {
  const StandIns hardware;
  const SiteFile ceiling("policy.toml", "gpu.extra_classes = 0xabcd");
  const Outcome greedy = Under(kBoth);
  EXPECT_EQ(greedy.out, "0x56 0x0\n");
  EXPECT_THAT(greedy.Messages(),
              ElementsAre(HasSubstr("gpu.extra_controls of the site's ceiling")));
  EXPECT_EQ(Execute({.argv = Program()}).out, "0x56 0x0\n") << "it names no policy";
  EXPECT_EQ(Under("gpu.extra_classes = []").out, "0x56 0x22\n");
}

TEST(GpuExtraRows, OneRunInAuditModeOrUnderLearnShowsThemAll) {
  const StandIns hardware;
  const Scratch folder;
  const Log log;
  EXPECT_EQ(
      Under("mode = 'audit'\ngpu = {extra_controls = [], extra_classes = []}\n" + log.Keys()).out,
      "0x0 0x0\n");
  EXPECT_THAT(
      Rdmashim({"check", folder.Write("p.toml", "version = 1"), "--against", log.path()}).out,
      AllOf(HasSubstr("lack 0x20800a4c"), HasSubstr("lack 0xabcd")));

  const std::string learnt = folder.path() + "/learnt.toml";
  Words words = {"learn", "-o", learnt, "--"};
  std::ranges::copy(Program(), std::back_inserter(words));
  EXPECT_EQ(Rdmashim(words).out, "0x0 0x0\n");
  EXPECT_THAT(ReadFile(learnt),
              HasSubstr("extra_controls = [0x20800a4c]\nextra_classes = [0xabcd]\n"));
  EXPECT_EQ(Rdmashim({"check", learnt, "--against", log.path()}).status, 0);
}

}  // namespace
}  // namespace rdmashim::test
