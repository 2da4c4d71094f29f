// A rehearsal of `./dev gpu-check` as an ordinary user, on the stand-ins for the GPU and libcuda.
#include <gmock/gmock.h>

#include "base/files.h"
#include "tests/guest/records.h"
#include "tests/guest/standin.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

class GpuCheck : public testing::Test {
 protected:
  Outcome Rehearse(const Words& options, Launch launch) {
    launch.argv = Join({"python3", "-B", Source("tests/gpu/check.py"), Built("rdmashim"), "--out",
                        out_.path() + "/new"},
                       options);
    launch.mode = Mode::kNative;
    launch.user = User::kNobody;
    launch.env.push_back("LD_LIBRARY_PATH=" + Built("standin_libcuda"));
    return Execute(launch);
  }

  [[nodiscard]] std::string Kept(const std::string& name) const {
    const std::string top = out_.path() + "/new/";
    return ReadFile(top + ListFolder(top).at(0) + "/" + name);
  }

 private:
  StandIns hardware_{"630.43.02"};
  Scratch out_;
};

TEST_F(GpuCheck, RunsWithoutLandlockOnAnUnknownDriverAndListsWhatTheTablesLack) {
  const Outcome outcome =
      Rehearse({"--only=driver", "--only=ipc", "--only=nvidia-smi"},
               {.before_exec = [] { BreakSyscall(SYS_landlock_create_ruleset, ENOSYS); }});
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("accept \"hidden_nodes\""), HasSubstr("accept \"nvidia_driver\""),
                    ContainsRegex("without libcuda +ok"), ContainsRegex("nvidia-smi +not run"),
                    ContainsRegex("another process +ok"),
                    HasSubstr(R"(RM_CONTROL {"cmd": "0x20800a4c"}, under gpu.extra_controls)")));
  EXPECT_THAT(Kept("driver.audit.jsonl"), HasSubstr("NV0000_GPU_GET_ATTACHED_IDS"));
  EXPECT_THAT(Kept("results.jsonl"), HasSubstr(R"("check": "ipc", "result": "ok")"));
}

TEST_F(GpuCheck, FailsWhereARefusalBreaksTheWork) {
  const Outcome outcome = Rehearse({"--only=device"}, {.env = {"STANDIN_NEEDS_CONTROL=1"}});
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_THAT(outcome.out,
              AllOf(ContainsRegex("device memory +FAILED"),
                    HasSubstr("audit: status 0, 16384 values right"), HasSubstr("cuInit failed")));
}

TEST_F(GpuCheck, FailsWhereAHealthReadingIsLostAndNotWhereOneChanges) {
  for (const bool lost : {false, true}) {
    const Scratch tools;
    Shell("chmod +x " +
          tools.Write("nvidia-smi", std::string("#!/bin/sh\necho \"  Power : $$ W\"\n") +
                                        (lost ? "grep -q librdmashim /proc/$$/maps" : "false") +
                                        " && echo '  ECC : N/A' || echo '  ECC : 0'"));
    const Outcome outcome =
        Rehearse({"--only=health"}, {.env = {"PATH=" + tools.path() + ":/usr/bin"}});
    EXPECT_THAT(outcome.out, ContainsRegex(lost ? "-q +FAILED.*unknown: ECC" : "-q +ok"))
        << outcome;
  }
}

TEST_F(GpuCheck, EndsInItsTimeThoughAProgramHangs) {
  const Scratch tools;
  Shell("chmod +x " + tools.Write("nvidia-smi", "#!/bin/sh\nsleep 1000"));
  const Outcome outcome = Rehearse({"--only=nvidia-smi", "--seconds=2"},
                                   {.env = {"PATH=" + tools.path() + ":/usr/bin"}});
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_THAT(Kept("results.jsonl"), HasSubstr(R"("result": "no time")"));
}

}  // namespace
}  // namespace rdmashim::test
