// `check --against`, on logs as people have them.
#include <gmock/gmock.h>

#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

struct LogCase {
  std::string command;  // it prints the log; $OK is a record that passes, and $NO one that does not
  int status;
  std::string says;
};

TEST(Replay, PassesOnlyALogWhoseRecordsItHasAllRead) {
  const Scratch folder;
  const std::string policy = folder.Write("p.toml", "rdma.remote_access = []");
  const std::string head = R"({"version":1,"command":"reg_mr","verdict":"allowed","count":1,)";
  const std::string deep = "head -c 99999 /dev/zero | tr '\\0' ";
  for (const auto& [command, status, says] : std::vector<LogCase>{
           {"true", 0, "Of 0 logged"},
           {R"(printf '\357\273\277%s\r\n\r\n%s' "$OK" "$OK")", 0, "Of 2 logged"},
           {R"(echo 'd[1]: {"version":"2.3"}'; echo '{"version":7}'; echo "rdmashim[2]: $OK")", 0,
            "2 lines are other programs'"},
           {R"(echo "epoch {1} of 9"; echo "[x {y}] rdmashim[2]: $NO")", 1, "1  reg_mr"},
           {R"(echo "$NO" | gzip)", 125, "compressed with gzip"},
           {R"(echo "$OK"; echo "$NO" | gzip)", 125, "log:2: this line may hold records"},
           {R"(echo "$OK"; echo "$NO" | bzip2)", 125, "bzip2"},
           {R"(echo "$NO" | iconv -t UTF-16)", 125, "UTF-16"},
           {R"(echo "$NO" | iconv -t UTF-16BE)", 125, "UTF-16"},
           {R"(echo "$OK"; echo "$NO" | cut -c1-30)", 125, "cut short"},
           {R"(echo "$OK"; echo "$OK$NO")", 125, "on a line"},
           {R"(echo "$OK"; echo "$NO" | sed 's/"/\\"/g; s/.*/{"log":"&"}/')", 125, "quoted"},
           {R"(echo "$OK"; echo "$NO" | sed s/remote_access/unheard_of/)", 125, "newer rdmashim"},
           {R"(echo "$OK"; echo "$NO" | sed s/:1,/:2,/)", 125, "of version 2"},
           {R"(echo "$NO"; echo "$NO" | gzip)", 1, "gzip"},
           {"printf '{\"version\":'; " + deep + "[; " + deep + "]; echo }", 125, "damaged"},
           {"head -c 2000000 /dev/zero", 125, "longer than 1 MiB"}}) {
    const Outcome outcome = Execute(
        {.argv = {"sh", "-c",
                  "(" + command + ") >log; " + Built("rdmashim") + " check " + policy +
                      " --against log"},
         .mode = Mode::kNative,
         .env = {"OK=" + head + R"("needs":[]})",
                 "NO=" + head + R"("needs":[{"key":"rdma.remote_access","value":"write"}]})"}});
    EXPECT_EQ(outcome.status, status) << command << outcome;
    EXPECT_THAT(outcome.out + outcome.err, testing::HasSubstr(says)) << command;
  }
}

}  // namespace
}  // namespace rdmashim::test
