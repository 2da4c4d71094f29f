// `rdmashim apply` and `rdmashim cut`, on honest programs.
#include <gmock/gmock.h>

#include <fstream>

#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

RDMASHIM_USER_SUITE(Change);

constexpr const char* kFlushed = "Work Request Flushed Error";
constexpr const char* kOnlyFirstNetwork = "rdma.peers = '192.0.2.0/24'\n";

// A connection on each of the two networks.
struct TwoNetworks {
  Loopback first;
  Loopback second{false, false, "rxe1", kAddress1};
};

TEST_P(Change, ACutFlushesWorkAndRefusesNewConnectionsUntilTheNextApply) {
  const Outside outside;
  const Outcome outcome = Confined("", [] {
    Loopback loop;
    loop.PostReceive();
    const Json report = Outside::Report({"cut", Outside::Self()});
    EXPECT_EQ(report["cut"].size(), 2);
    EXPECT_EQ(loop.Receive(), kFlushed);
    EXPECT_EQ(ConnectToItself(loop.sender), EACCES);
    EXPECT_EQ(ErrorOf(CreateQp(loop.pd, loop.cq, IBV_QPT_UD)), EOPNOTSUPP);
    EXPECT_THAT(Outside::Rdmashim({"status"}).out, HasSubstr("a cut, until `rdmashim uncut`"));

    EXPECT_EQ(Outside::Rdmashim({"uncut", Outside::Self()}).status, 0);
    EXPECT_EQ(Loopback().RoundTrip("again"), "again");
  });
  EXPECT_THAT(outcome.err, HasSubstr("since `rdmashim cut`"));
}

TEST_P(Change, ACutIsAnsweredThoughTheProgramExitsAtOnce) {
  const Words perftest = {"ib_write_bw",
                          "-x",
                          "1",
                          "-F",
                          "-s",
                          "64",
                          "-t",
                          "1",
                          "-Q",
                          "1",
                          "-q",
                          "40",
                          "--run_infinitely",
                          "-p",
                          std::to_string(FreshPort())};
  const Child server({.argv = perftest, .mode = Mode::kNative});
  ASSERT_TRUE(Eventually([&] { return IsListening(std::stoi(perftest.back())); }));
  const long before = PortCounter("sent_pkts");
  Child client({.argv = Join(perftest, {kAddress0}), .user = GetParam()});
  ASSERT_TRUE(Eventually([&] { return PortCounter("sent_pkts") > before; }));
  const Outcome cut = Rdmashim({"cut", "pid:" + std::to_string(client.pid())}, GetParam());
  EXPECT_EQ(cut.status, 0) << cut;
  EXPECT_THAT(client.Wait().err, HasSubstr("Completion with error"));
}

TEST_P(Change, ACutOfOnePeerLeavesTheOthers) {
  const Outside outside;
  std::optional<SiteFile> hosts;
  if (IsOuter()) hosts.emplace("hosts", "storage 198.51.100.1\n");
  Confined("", [] {
    for (const char* peer : {kAddress1, "198.51.100.0/24", "host:storage"}) {
      TwoNetworks both;
      both.second.PostReceive();
      EXPECT_EQ(Outside::Report({"cut", Outside::Self(), "--peer", peer})["cut"].size(), 2) << peer;
      EXPECT_EQ(both.second.Receive(), kFlushed);
      EXPECT_EQ(ConnectToItself(both.second.sender, kAddress1), EACCES);
      EXPECT_EQ(both.first.RoundTrip("still"), "still");
      EXPECT_EQ(Outside::Rdmashim({"uncut", Outside::Self()}).status, 0);
    }
    for (const char* wrong : {"storage", "host:nobody", "198.51.100"}) {
      EXPECT_EQ(Outside::Rdmashim({"cut", Outside::Self(), "--peer", wrong}).status, 125) << wrong;
    }
  });
}

TEST_P(Change, BothEndsOfAnRdmaCmConnectionHearOfACut) {
  const Outside outside;
  Confined("", [] {
    const CmPair pair({kAddress0, 7601});
    EXPECT_EQ(Outside::Report({"cut", Outside::Self()})["cut"].size(), 2);
    EXPECT_EQ(NextEvent(pair.client->channel), RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(NextEvent(pair.server->channel), RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(Connect(CreateId(pair.client->channel), {kAddress0, 7601}), EACCES);
  });
}

TEST_P(Change, ApplyCutsWhatTheNewPolicyRefusesUnlessItIsADryRunOrKeeps) {
  const Outside outside;
  Confined("", [] {
    TwoNetworks both;
    const Outcome dry = Outside::Apply(kOnlyFirstNetwork, {"--dry-run"});
    EXPECT_EQ(dry.status, 0) << dry;
    EXPECT_THAT(dry.out, HasSubstr("2 connections would be cut"));
    EXPECT_THAT(dry.out, HasSubstr("rdma.peers"));
    ibv_qp* spare = CreateQp(both.second.pd, both.second.cq);
    EXPECT_EQ(ConnectToItself(spare, kAddress1), 0);

    EXPECT_THAT(Outside::Apply(kOnlyFirstNetwork, {"--keep"}).out, HasSubstr("3 connections kept"));
    EXPECT_EQ(both.second.RoundTrip("kept"), "kept");
    EXPECT_EQ(ConnectToItself(spare, kAddress1), EACCES);

    both.second.PostReceive();
    const Outcome applied = Outside::Apply(kOnlyFirstNetwork);
    EXPECT_EQ(applied.status, 0) << applied;
    EXPECT_EQ(both.second.Receive(), kFlushed);
    EXPECT_EQ(both.first.RoundTrip("allowed"), "allowed");
  });
}

TEST_P(Change, APolicyCanBeWidenedAndLaterProgramsStartUnderIt) {
  const Outside outside;
  Confined("rdma = {devices = 'rxe0', qp_types = 'rc'}", [] {
    const Loopback loop;
    EXPECT_EQ(ErrorOf(CreateQp(loop.pd, loop.cq, IBV_QPT_UC)), EOPNOTSUPP);
    EXPECT_EQ(Outside::Apply("").status, 0);
    EXPECT_NE(CreateQp(loop.pd, loop.cq, IBV_QPT_UC), nullptr);
    EXPECT_THAT(Shell("ibv_devinfo"), HasSubstr("rxe1"));
  });
}

TEST_P(Change, AQuotaBelowPresentUseRefusesNewObjectsAndDestroysNone) {
  const Outside outside;
  for (const char* before : {"", "rdma.limits.qps = 10"}) {
    Confined(before, [] {
      Loopback loop;
      ibv_qp* third = CreateQp(loop.pd, loop.cq);
      EXPECT_EQ(Outside::Apply("rdma.limits.qps = 2").status, 0);
      EXPECT_EQ(OwnStatus()["limits"]["qps"], Json({{"used", 3}, {"limit", 2}}));
      EXPECT_EQ(CreateQp(loop.pd, loop.cq), nullptr);
      EXPECT_EQ(loop.RoundTrip("alive"), "alive");
      ibv_destroy_qp(third);
      EXPECT_EQ(CreateQp(loop.pd, loop.cq), nullptr);
      ibv_destroy_qp(loop.sender);
      EXPECT_NE(CreateQp(loop.pd, loop.cq), nullptr);
    });
  }
}

TEST_P(Change, AFileWithAnErrorChangesNothing) {
  const Outside outside;
  Confined("", [] {
    Loopback loop;
    for (const auto& [text, cause] :
         {std::pair("rdma.peers = []\nrdma.peer = 1", "new.toml:2"),
          {"rdma.peers = 'host:nobody'", "/etc/rdmashim/hosts"},
          {"rdma.peers = []\naudit.file = '/no/such/folder/log'", "/no/such/folder"}}) {
      const Outcome outcome = Outside::Apply(text);
      EXPECT_EQ(outcome.status, 125) << text;
      EXPECT_THAT(outcome.err, HasSubstr(cause));
    }
    EXPECT_EQ(OwnStatus()["generation"], 0);
    EXPECT_EQ(loop.RoundTrip("alive"), "alive");
  });
}

TEST_P(Change, AuditModeBecomesEnforcementAndTheLogSaysWhoDidIt) {
  const Outside outside;
  const Log log;
  const std::string policy = log.Keys() + kOnlyFirstNetwork;
  Inside({.policy = "mode = 'audit'\n" + policy, .env = {"ENFORCED=" + policy}}, [] {
    TwoNetworks both;
    EXPECT_EQ(both.second.RoundTrip("logged"), "logged");
    both.second.PostReceive();
    EXPECT_EQ(Outside::Apply(getenv("ENFORCED")).status, 0);
    EXPECT_EQ(both.second.Receive(), kFlushed);
    EXPECT_EQ(OwnStatus()["mode"], "enforce");
  });
  const std::vector<Json> records = log.Read();
  const auto change = std::ranges::find(
      records, "apply", [](const Json& record) { return record.value("event", ""); });
  ASSERT_NE(change, records.end());
  EXPECT_EQ((*change)["uid"], kNobody);
  EXPECT_EQ((*change)["generation"], 1);
  EXPECT_EQ((*change)["cut"], 2);
  EXPECT_NE((*change)["policy"], records[0]["policy"]);
}

TEST_P(Change, ALogSaysWhoEndedIt) {
  const Outside outside;
  const Log log;
  Confined(log.Keys(), [] { EXPECT_EQ(Outside::Apply("").status, 0); });
  const std::vector<Json> records = log.Read();
  ASSERT_EQ(records.size(), 1);
  EXPECT_EQ(Json({records[0]["event"], records[0]["uid"], records[0].at("next_log")}),
            Json({"apply", kNobody, nullptr}));
}

TEST_P(Change, ApplyAllReadsTheSitesFilesAgainAndNotTheJobs) {
  const Outside outside;
  std::optional<SiteFile> ceiling;
  if (IsOuter()) ceiling.emplace("policy.toml", "");
  Confined("rdma.limits.qps = 9", [] {
    const auto apply_all = [](const std::string& text) {
      Outside::Run({"sh", "-c", "echo \"$0\" >/etc/rdmashim/policy.toml", text}, User::kRoot);
      return Outside::Rdmashim({"apply", "--all"}, User::kRoot);
    };
    TwoNetworks both;
    std::ofstream(getenv("RDMASHIM_POLICY")) << "";
    EXPECT_EQ(apply_all("rdma.peer = 1").status, 125);
    EXPECT_EQ(Outside::ReadyQps(), 4);
    EXPECT_EQ(apply_all(kOnlyFirstNetwork).status, 0);
    EXPECT_EQ(Outside::ReadyQps(), 2);
    EXPECT_EQ(OwnStatus()["limits"]["qps"]["limit"], 9);
    // The job's own file cannot widen the ceiling.
    EXPECT_EQ(Outside::Apply("rdma.peers = '0.0.0.0/0'").status, 0);
    EXPECT_EQ(ConnectToItself(both.second.sender, kAddress1), EACCES);
  });
}

TEST_P(Change, WhatCannotBeTakenBackIsNamed) {
  const Outside outside;
  Confined("", [] {
    TwoNetworks both;
    ASSERT_NE(ibv_reg_mr(both.first.pd, both.first.inbox.data(), 1, IBV_ACCESS_REMOTE_READ),
              nullptr);
    CreateReadyUdQp(both.first.pd, both.first.cq);
    const std::string with_ud = "rdma = {peers = '192.0.2.0/24', qp_types = ['rc', 'ud']}";
    for (const auto& [outcome, what] :
         {std::pair(Outside::Apply("rdma.remote_access = []"), "the remote right \"read\" keep it"),
          {Outside::Apply(kOnlyRxe0), "keeps rxe1 open"},
          {Outside::Apply(with_ud), "address handles still work"},
          {Outside::Apply(with_ud), "address handles still work"}}) {
      EXPECT_EQ(outcome.status, 1) << outcome;
      EXPECT_THAT(outcome.out, HasSubstr(what));
    }
    EXPECT_EQ(Outside::Report({"cut", Outside::Self()})["cut"].size(), 3);
  });
}

TEST_P(Change, ASandboxIsNamedByItsIdOrByAnyProcessInIt) {
  const Outside outside;
  Confined("", [] {
    const Loopback loop;
    const std::string id = OwnStatus()["sandbox"];
    InChild([&] {
      for (const std::string& name : {id, id.substr(0, 5), Outside::Self()}) {
        EXPECT_EQ(Outside::Report({"cut", name, "--dry-run"})["cut"].size(), 2) << name;
      }
    });
    for (const char* wrong : {"zz", "pid:1", "job:1", "pod:a/b", "pod:a", "node:1"}) {
      const Outcome outcome = Outside::Rdmashim({"cut", wrong});
      EXPECT_EQ(outcome.status, 125);
      EXPECT_THAT(outcome.err, HasSubstr(wrong));
    }
    EXPECT_EQ(Outside::ReadyQps(), 2);
  });
}

}  // namespace
}  // namespace rdmashim::test
