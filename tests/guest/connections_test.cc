// `rdmashim connections`, the metrics that come from it, and flow records.
#include <gmock/gmock.h>
#include <sys/prctl.h>

#include <csignal>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

RDMASHIM_USER_SUITE(Connections);

Json RowOf(const Json& report, const ibv_qp* qp) {
  for (const Json& row : report["connections"]) {
    if (row["qp"] == qp->qp_num) return row;
  }
  ADD_FAILURE() << "no QP " << qp->qp_num << " in " << report;
  return {};
}

void ExpectFields(const Json& row, const Json& expected) {
  for (const auto& [name, value] : expected.items()) {
    EXPECT_EQ(row.value(name, Json("(absent)")), value) << name << " in " << row;
  }
}

TEST_P(Connections, ListEachQpWithItsProcessAndItsPeer) {
  const Outside outside;
  std::optional<SiteFile> hosts;
  if (IsOuter()) hosts.emplace("hosts", "gpu01 192.0.2.1\n");
  Inside({.policy = "", .env = {"RANK=3"}}, [] {
    const Loopback loop;
    const ibv_qp* fresh = CreateQp(loop.pd, loop.cq);
    const ibv_qp* datagram = CreateQp(loop.pd, loop.cq, IBV_QPT_UD);
    const CmPair pair({kAddress0, 7600});
    const Json report = Outside::Report({"connections", Outside::Self()});
    EXPECT_EQ(report["connections"].size(), 6);
    for (const auto& [qp, peer] :
         {std::pair(loop.sender, loop.receiver), {pair.client->qp, pair.server->qp}}) {
      ExpectFields(RowOf(report, qp), {{"sandbox", OwnStatus()["sandbox"]},
                                       {"pid", getpid()},
                                       {"rank", 3},
                                       {"device", "rxe0"},
                                       {"type", "rc"},
                                       {"state", "rts"},
                                       {"source", kAddress0},
                                       {"peer", kAddress0},
                                       {"peer_name", "gpu01"},
                                       {"peer_qp", peer->qp_num},
                                       {"sent_per_second", 0},
                                       {"stalled", false}});
    }
    ExpectFields(RowOf(report, fresh), {{"state", "reset"}, {"peer", nullptr}});
    ExpectFields(RowOf(report, datagram),
                 {{"type", "ud"}, {"sent_per_second", nullptr}, {"received_per_second", nullptr}});
    const std::string text = Outside::Rdmashim({"connections"}).out;
    EXPECT_THAT(text,
                ContainsRegex("rc +rts +192.0.2.1 +192.0.2.1 \\(gpu01\\) +[0-9]+s +0 +0 +no"));
    EXPECT_THAT(text, ContainsRegex("ud +reset +- +- +[0-9]+s +unknown +unknown"));

    ibv_destroy_qp(loop.sender);
    EXPECT_EQ(Outside::Report({"connections"})["connections"].size(), 5);
  });
}

TEST_P(Connections, RatesAgreeWithTheDevicesCountersAcrossAWrap) {
  const Outside outside;
  Confined("", [] {
    using Clock = std::chrono::steady_clock;
    // 1,280 packets a second, and the numbers wrap after two seconds.
    constexpr uint32_t kFirst = (1 << 24) - 2560;
    const Loopback loop;
    std::vector<char> bytes(1 << 16);
    const ibv_mr* region = ibv_reg_mr(loop.pd, bytes.data(), bytes.size(),
                                      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    ASSERT_EQ(ConnectToItself(loop.sender, kAddress0, kFirst), 0);
    const Clock::time_point began = Clock::now();
    const std::array before = {PortCounter("sent_pkts"), PortCounter("rcvd_pkts")};
    std::jthread sender([&](const std::stop_token& stop) {
      for (Clock::time_point next = began; !stop.stop_requested();) {
        EXPECT_EQ(PostWrite(loop.sender, region), 0);
        std::this_thread::sleep_until(next += std::chrono::milliseconds(50));
      }
    });
    const Json row = RowOf(Outside::Report({"connections", "--interval", "4"}), loop.sender);
    const double seconds = std::chrono::duration<double>(Clock::now() - began).count();
    sender = {};
    for (const auto& [field, packets] :
         {std::pair("sent_per_second", PortCounter("sent_pkts") - before[0]),
          {"received_per_second", PortCounter("rcvd_pkts") - before[1]}}) {
      EXPECT_GT(packets, 4000);
      EXPECT_NEAR(row[field].get<double>() * seconds / static_cast<double>(packets), 1, 0.1) << row;
    }
  });
}

TEST_P(Connections, OneThatFallsSilentHasStalledAndWatchingLeavesTheBrokerIdle) {
  const Outside outside;
  Confined("", [] {
    Loopback used;
    const Loopback unused;
    EXPECT_EQ(used.RoundTrip("once"), "once");
    EXPECT_EQ(RowOf(Outside::Report({"connections"}), used.sender)["stalled"], nullptr);
    sleep(1);
    const long wake_ups = BrokerWakeUps();
    sleep(4);
    EXPECT_EQ(BrokerWakeUps(), wake_ups);

    const Json report = Outside::Report({"connections"});
    EXPECT_EQ(RowOf(report, used.sender)["stalled"], true);
    EXPECT_EQ(RowOf(report, unused.sender)["stalled"], false);
    const std::string metrics = Outside::Rdmashim({"status", "--prometheus"}).out;
    EXPECT_THAT(metrics, ContainsRegex("\nrdmashim_stalled_connections\\{[^}]*\\} 2\n"));
    EXPECT_THAT(metrics, ContainsRegex("\nrdmashim_connections\\{[^}]*state=\"rts\"\\} 4\n"));
    EXPECT_EQ(used.RoundTrip("again"), "again");
    EXPECT_NE(RowOf(Outside::Report({"connections"}), used.sender)["stalled"], true);
  });
}

TEST_P(Connections, ASandboxThatHangsIsNamedAndTheOthersAreListed) {
  const Outside outside;
  std::optional<Child> hung;
  pid_t broker = 0;
  if (IsOuter()) {
    hung.emplace(Launch{
        .argv = {"sh", "-c", "echo up; exec sleep 100"}, .user = GetParam(), .policy = "# hangs"});
    ASSERT_TRUE(Eventually([&] { return !hung->OutputSoFar().empty(); }));
    ASSERT_NE(broker = FindBroker(hung->policy_path()), 0);
    StopBroker(broker);
  }
  Confined("", [] {
    const Loopback loop;
    const Json report = Outside::Report({"connections"}, 1);
    EXPECT_EQ(report["connections"].size(), 2);
    ASSERT_EQ(report["unanswered"].size(), 1);
    const Outcome cut = Outside::Rdmashim({"cut", report["unanswered"][0]});
    EXPECT_EQ(cut.status, 125);
    EXPECT_THAT(cut.err, HasSubstr("is unchanged"));
  });
  if (broker != 0) kill(broker, SIGKILL);
}

TEST_P(Connections, ATenantsNamesStayText) {
  const Outside outside;
  Confined("", [] {
    prctl(PR_SET_NAME, "\x1b[2J\"\\\xff\n}x");
    const Loopback loop;
    for (const Words& words : {Words{"connections"},
                               {"top"},
                               {"status", "--prometheus"},
                               {"cut", Outside::Self(), "--dry-run"}}) {
      const Outcome outcome = Outside::Rdmashim(words);
      EXPECT_EQ(outcome.status, 0) << outcome;
      EXPECT_THAT(outcome.out, Not(ContainsRegex("[\x1b\xff]|\n\\}x"))) << words[0];
    }
    EXPECT_THAT(RowOf(Outside::Report({"connections"}), loop.sender)["program"].get<std::string>(),
                HasSubstr("[2J\"\\"));
  });
}

TEST_P(Connections, AUserSeesOnlyTheirOwn) {
  const Outside outside;
  std::optional<Child> roots;
  if (IsOuter()) {
    const uint16_t port = FreshPort();
    roots.emplace(Launch{.argv = {"ibv_rc_pingpong", "-g", "1", "-p", std::to_string(port)}});
    ASSERT_TRUE(Eventually([&] { return IsListening(port); }));
  }
  Confined("", [] {
    const Loopback loop;
    EXPECT_EQ(Outside::Report({"connections"})["connections"].size(), 2);
    const Outcome to_root = Outside::Rdmashim({"connections", "--json"}, User::kRoot);
    const Json all = Json::parse(to_root.out);
    EXPECT_EQ(all["connections"].size(), 3) << to_root;
    for (const Json& row : all["connections"]) {
      if (row["pid"] == getpid()) continue;
      EXPECT_EQ(Outside::Rdmashim({"cut", row["sandbox"]}).status, 125);
    }
  });
}

TEST_P(Connections, FlowRecordsHaveBothEndsAndSayHowEachEnded) {
  const Outside outside;
  const Log log;
  Confined("audit = {flows = true, file = '" + log.path() + "'}", [] {
    const Loopback first;
    EXPECT_EQ(ConnectToItself(first.sender), 0);
    ibv_destroy_qp(first.sender);
    const Loopback second(false, false, "rxe1", kAddress1);
    ibv_destroy_qp(second.sender);
    EXPECT_EQ(Outside::Rdmashim({"cut", Outside::Self(), "--peer", kAddress1}).status, 0);
  });
  if (!IsOuter()) return;
  Words events;
  for (const Json& record : log.Read()) {
    events.push_back(absl::StrCat(record.value("event", ""), " ", record.value("device", ""), " ",
                                  record.value("reason", "")));
    if (record["event"] == "cut") continue;
    const char* address = record["device"] == "rxe0" ? kAddress0 : kAddress1;
    ExpectFields(record, {{"source", address}, {"peer", address}, {"type", "rc"}});
    for (const char* field : {"pid", "qp", "peer_qp"}) EXPECT_GT(record[field], 0) << record;
    EXPECT_EQ(record.contains("began"), record["event"] == "end");
  }
  EXPECT_THAT(events,
              ElementsAre("begin rxe0 ", "begin rxe0 ", "end rxe0 modified", "begin rxe0 ",
                          "end rxe0 destroyed", "begin rxe1 ", "begin rxe1 ", "end rxe1 destroyed",
                          "end rxe1 cut", "cut  ", "end rxe0 closed"));
  const Scratch folder;
  const Outcome replay = Rdmashim({"check", folder.Write("p.toml", ""), "--against", log.path()});
  EXPECT_EQ(replay.status, 0) << replay;
}

TEST_P(Connections, LeaveNoFlowRecordUnlessThePolicyAsks) {
  const Log log;
  Confined(log.Keys("all"), [] { const Loopback loop; });
  const std::vector<Json> records = log.Read();
  EXPECT_FALSE(records.empty());
  for (const Json& record : records) EXPECT_FALSE(record.contains("event")) << record;
}

}  // namespace
}  // namespace rdmashim::test
