// For each key of the policy: a stock program that it allows, and the same program refused.
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct Key {
  std::string key;
  std::string allowing;
  std::string refusing;
  Words program;  // both ends
  int error;
  std::string command;
};

Words PingPongWords(const std::string& kind, const Words& more = {}) {
  return Join({"ibv_" + kind + "_pingpong", "-d", "rxe0", "-g", "1", "-n", "10", "-s", "1024"},
              more);
}
Words WriteBwWords(const Words& more = {}) {
  return Join({"ib_write_bw", "-d", "rxe0", "-x", "1", "-F", "-n", "10"}, more);
}
Words RpingWords() { return {"rping", "-C", "2", "-a", kAddress0}; }

std::vector<Key> Keys() {
  return {
      {"devices", "'rxe0'", "'rxe1'", RpingWords(), ENODEV, "cm_addr_resolved"},
      {"qp_types", "'uc'", "'rc'", PingPongWords("uc"), EOPNOTSUPP, "QP_CREATE"},
      {"remote_access", "'write'", "'read'", WriteBwWords(), EACCES, "reg_mr"},
      {"peers", "'192.0.2.0/24'", "'192.0.3.0/24'", PingPongWords("rc"), EACCES, "modify_qp"},
      {"sources", "'192.0.2.1'", "'198.51.100.1'", RpingWords(), EACCES, "cm_addr_resolved"},
      {"pkeys", "0xffff", "0x8001", PingPongWords("rc"), EACCES, "modify_qp"},
      {"traffic_classes", "106", "0", WriteBwWords({"--tclass=106"}), EACCES, "modify_qp"},
      {"service_levels", "3", "0", PingPongWords("rc", {"-l", "3"}), EACCES, "modify_qp"},
      {"rdma_cm", "true", "false", RpingWords(), EOPNOTSUPP, "cm_resolve_ip"},
      {"limits.contexts", "1", "0", PingPongWords("rc"), ENOMEM, "GET_CONTEXT"},
      {"limits.pds", "1", "0", PingPongWords("rc"), ENOMEM, "alloc_pd"},
      {"limits.mrs", "1", "0", PingPongWords("rc"), ENOMEM, "reg_mr"},
      {"limits.cqs", "1", "0", PingPongWords("rc"), ENOMEM, "CQ_CREATE"},
      {"limits.qps", "4", "3", PingPongWords("srq", {"-q", "4"}), ENOMEM, "QP_CREATE"},
      {"limits.srqs", "1", "0", PingPongWords("srq"), ENOMEM, "SRQ_CREATE"},
      {"limits.ahs", "1", "0", PingPongWords("ud"), ENOMEM, "create_ah"},
      {"limits.pinned_memory", "'64KiB'", "'60KiB'", PingPongWords("rc", {"-s", "65536"}), ENOMEM,
       "reg_mr"},
  };
}

// The server runs natively.
Outcome RunClient(const Words& program, const std::string& policy) {
  const uint16_t port = FreshPort();
  const Words words = Join(program, {"-p", std::to_string(port)});
  const bool rping = program[0] == "rping";
  return RunPair({.argv = rping ? Join(words, {"-s"}) : words,
                  .mode = Mode::kNative,
                  .user = User::kNobody},
                 {.argv = Join(words, {rping ? "-c" : kAddress0}),
                  .user = User::kNobody,
                  .policy = policy},
                 port)
      .client;
}

using EachKey = testing::TestWithParam<Key>;

TEST_P(EachKey, AllowsAndRefusesAStockProgram) {
  const Key& key = GetParam();
  const std::string name = "rdma." + key.key;
  const Outcome allowed = RunClient(key.program, name + " = " + key.allowing);
  EXPECT_EQ(allowed.status, 0) << allowed;
  EXPECT_THAT(allowed.Messages(), IsEmpty());

  // An audit log turns the shim's own check off.
  const Log log;
  for (const std::string& audit : {std::string(), log.Keys()}) {
    const Outcome refused = RunClient(key.program, audit + name + " = " + key.refusing);
    EXPECT_NE(refused.status, 0);
    EXPECT_THAT(refused.Messages(),
                ElementsAre(AllOf(HasSubstr("refused " + key.command + "("), HasSubstr(name))));
  }
  const std::vector<Json> records = log.Read();
  ASSERT_EQ(records.size(), 1);
  EXPECT_EQ(records[0]["verdict"], "refused");
  EXPECT_EQ(records[0]["rule"], name);
  EXPECT_EQ(records[0]["command"], key.command);
  EXPECT_EQ(records[0]["errno"], key.error);
  EXPECT_EQ(records[0]["program"], key.program[0].substr(0, 15));
}

INSTANTIATE_TEST_SUITE_P(, EachKey, testing::ValuesIn(Keys()), [](const auto& info) {
  return info.param.key.substr(info.param.key.find('.') + 1);
});

std::string Ready(const std::string& name) {
  return ReadFile(Source("examples/policies/" + name + ".toml"));
}

TEST(ReadyPolicies, AllowWhatTheySayTheyWereTestedWith) {
  const auto passes = [](const std::string& policy, const Words& program) {
    const Outcome outcome = RunClient(program, Ready(policy));
    EXPECT_EQ(outcome.status == 0, outcome.Messages().empty()) << outcome;
    return outcome.status == 0;
  };
  Words atomics = WriteBwWords();
  atomics[0] = "ib_atomic_bw";
  EXPECT_TRUE(passes("nccl", atomics));
  EXPECT_TRUE(passes("nvshmem", atomics));
  EXPECT_TRUE(passes("locked-down", WriteBwWords()));
  EXPECT_FALSE(passes("locked-down", atomics));
  EXPECT_FALSE(passes("locked-down", PingPongWords("ud")));
  EXPECT_TRUE(passes("efa", PingPongWords("ud")));
}

TEST(TwoSandboxes, ShareADeviceAndEachKeepsToItsPeersAndItsLimit) {
  const HostChange addresses(
      "ip address add 192.0.2.2/24 dev rd0; ip address add 192.0.2.3/24 dev rd0",
      "ip address del 192.0.2.2/24 dev rd0; ip address del 192.0.2.3/24 dev rd0");
  const Scratch shared;
  const Child server({.argv = {"rping", "-s", "-P", "-a", "0.0.0.0"}, .mode = Mode::kNative});
  ASSERT_TRUE(Eventually([] { return IsListening(7174); }));
  const std::string visit =
      "for peer in 2 3; do LD_PRELOAD=" + Built("libsteady_rping.so") +
      " rping -c -C 2 -a 192.0.2.$peer >/dev/null && echo reached $peer; done;";
  const auto policy = [](const char* peer) {
    return std::string("rdma.limits.qps = 1\nrdma.peers = '") + peer + "'";
  };

  // The first ends by holding its one QP, and being refused another.
  Child first({.argv = {"sh", "-c",
                        visit +
                            "ibv_rc_pingpong -d rxe0 -p 9001 >/dev/null & "
                            "until ss -Hltn | grep -q :9001; do sleep 0.1; done;"
                            "ibv_rc_pingpong -d rxe0 -p 9002 || echo full; "
                            "until [ -e " +
                            shared.path() + "/done ]; do sleep 0.1; done; kill $!"},
               .user = User::kNobody,
               .policy = policy("192.0.2.2")});
  ASSERT_TRUE(Eventually([&] { return first.OutputSoFar().ends_with("full\n"); }));
  const Outcome second =
      Execute({.argv = {"sh", "-c", visit}, .user = User::kNobody, .policy = policy("192.0.2.3")});
  std::ignore = shared.Write("done", "");

  EXPECT_EQ(second.out, "reached 3\n") << second;
  EXPECT_THAT(second.Messages(), ElementsAre(HasSubstr("rdma.peers")));
  const Outcome outcome = first.Wait();
  EXPECT_EQ(outcome.out, "reached 2\nfull\n") << outcome;
  EXPECT_THAT(outcome.Messages(),
              ElementsAre(HasSubstr("rdma.peers"), HasSubstr("rdma.limits.qps")));
}

}  // namespace
}  // namespace rdmashim::test
