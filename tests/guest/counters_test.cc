// Bytes and retransmissions, by the kernel's counter sets and the stand-in NIC, and a sandbox's
// activity.
#include <gmock/gmock.h>

#include <csignal>

#include "tests/guest/bare_context.h"
#include "tests/guest/outside.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/standin.h"
#include "tests/guest/tenant.h"
#include "tests/programs/own_mailbox.h"

namespace rdmashim::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

RDMASHIM_USER_SUITE(Counters);

constexpr const char* kCountEachProcess = "rdma statistic qp set link standin0/1 auto pid on";

void Write(StandInLink& link, uint32_t bytes) {
  const ibv_mr* region = ibv_reg_mr(link.pd, link.host.data(), link.host.size(), kReadWrite);
  EXPECT_EQ(
      link.Transfer(IBV_WR_RDMA_WRITE, region, reinterpret_cast<uintptr_t>(region->addr), bytes),
      IBV_WC_SUCCESS);
}

Json OwnCounters() { return Outside::Report({"connections", Outside::Self()})["counters"]; }

std::string OwnMetrics() {
  return Outside::Rdmashim({"status", Outside::Self(), "--prometheus"}).out;
}

TEST_P(Counters, GiveAProcessItsTrueBytesAfterItsQpsHaveGone) {
  const StandIns stand_ins;
  const HostChange mode(kCountEachProcess, ":");
  const Outside outside;
  const Log log;
  Confined(log.Keys(), [] {
    StandInLink first;
    Write(first, 5000);
    const Json row = OwnCounters().at(0);
    EXPECT_EQ(row["pid"], getpid());
    EXPECT_EQ(absl::StrCat(row["scope"].dump(), row["sent_bytes"].dump(), " ",
                           row["received_bytes"].dump(), " ", row["retransmissions"].dump(), " ",
                           row["sent_bytes_per_second"].dump()),
              R"("process"5000 5000 0 0)");
    EXPECT_THAT(Outside::Rdmashim({"connections"}).out,
                ContainsRegex("standin0 +process +4.9 KiB +4.9 KiB +0 B +0 B +0\n"));

    // Nobody looks at these before they go, and each next set has the same id.
    Write(first, 600);
    for (ibv_qp* qp : first.qps) ibv_destroy_qp(qp);
    StandInLink second;
    Write(second, 70);
    for (ibv_qp* qp : second.qps) ibv_destroy_qp(qp);
    EXPECT_THAT(OwnCounters(), IsEmpty());
    EXPECT_THAT(OwnMetrics(),
                ContainsRegex("\nrdmashim_sent_bytes_total\\{[^}]*device=\"standin0\","
                              "port=\"1\",scope=\"process\"\\} 5670\n"));
    EXPECT_THAT(Outside::Rdmashim({"top"}).out, HasSubstr("standin0: sent 5.5 KiB"));
    EXPECT_THAT(Outside::Rdmashim({"why", Outside::Self()}).out,
                HasSubstr("the job's processes have sent 5.5 KiB, received 5.5 KiB and"));
    StandInLink left_open;
    Write(left_open, 8);
  });
  if (!IsOuter()) return;
  EXPECT_EQ(
      log.Summaries().at(0)["traffic"],
      Json::parse(
          R"({"process": {"sent_bytes": 5678, "received_bytes": 5678, "retransmissions": 0}})"));
}

TEST_P(Counters, AreUnknownUntilRootTurnsThemOn) {
  const StandIns stand_ins;
  const Outside outside;
  Confined("", [] {
    StandInLink link;
    Write(link, 5000);
    EXPECT_THAT(OwnCounters(), IsEmpty());
    EXPECT_THAT(OwnMetrics(), Not(HasSubstr("\nrdmashim_sent_bytes_total")));
  });
}

TEST_P(Counters, AreReadTwiceAsManyQpsGoAndASetThatIsTooLargeToListHangsNothing) {
  const StandIns stand_ins;
  const HostChange mode(kCountEachProcess, ":");
  const Outside outside;
  Confined("", [] {
    const StandInLink link;
    std::vector<ibv_qp*> qps;
    const auto make = [&](size_t count) {
      while (qps.size() < count)
        ASSERT_EQ(MoveToInit(qps.emplace_back(CreateQp(link.pd, link.cq))), 0);
    };
    make(20);
    const long queries = NicParameter("set_queries");
    for (ibv_qp* qp : link.qps) ibv_destroy_qp(qp);
    for (ibv_qp* qp : std::exchange(qps, {})) ibv_destroy_qp(qp);
    EXPECT_EQ(NicParameter("set_queries") - queries, 2 + 1);  // the kernel reads it as it goes
    make(400);
    EXPECT_EQ(OwnCounters().size(), 1) << "over a page";
    make(2800);
    EXPECT_EQ(Outside::Rdmashim({"top"}).status, 0);
  });
}

TEST_P(Counters, OfANeighbourAreNotShownToOneThatClaimsItsQp) {
  const StandIns stand_ins;
  const HostChange mode(kCountEachProcess, ":");
  const Outside outside;
  std::optional<StandInLink> neighbour;
  if (IsOuter()) Write(neighbour.emplace(), 5000);
  Confined("", [] {
    constexpr uint32_t kNeighbours = 16;  // the stand-in's first number
    ibv_context* context = OpenDevice(kStandInNic);
    ibv_pd* pd = ibv_alloc_pd(context);
    ibv_qp* qp = CreateQp(pd, ibv_create_cq(context, 1, nullptr, nullptr, 0));
    MisnameNewQp(qp->handle, kNeighbours);
    ASSERT_EQ(MoveToInit(qp), 0);
    const Json report = Outside::Report({"connections", Outside::Self()});
    EXPECT_EQ(report["connections"].at(0)["qp"], kNeighbours);
    EXPECT_THAT(report["counters"], IsEmpty());
    EXPECT_THAT(Outside::Run({"rdma", "statistic", "qp", "show"}).out,
                ContainsRegex("rdma_tx_bytes 5000[^<]*<16,17>"));
  });
  if (neighbour) ibv_close_device(neighbour->context);
}

TEST_P(Counters, OfItsOwnTellAPeerThatPostsNoReceiveFromLoss) {
  const StandIns stand_ins;
  const HostChange mode(kCountEachProcess, ":");
  const Outside outside;
  Confined("", [] {
    StandInLink link;
    ibv_sge piece = {reinterpret_cast<uintptr_t>(link.host.data()), 8, link.host_mr->lkey};
    ibv_send_wr work{};
    work.sg_list = &piece;
    work.num_sge = 1;
    work.opcode = IBV_WR_SEND;
    ibv_send_wr* bad = nullptr;
    ASSERT_EQ(ibv_post_send(link.qps[0], &work, &bad), 0);
    ASSERT_TRUE(Eventually([] { return OwnCounters().at(0)["retransmissions"] > 0; }));
    // The port's own count of such packets stays at 0.
    const Json report = Outside::Report({"why", Outside::Self()}, 1);
    EXPECT_EQ(report["findings"].at(0)["cause"], "peer_not_ready") << report;
    EXPECT_THAT(report["notes"].dump(), HasSubstr("the most retransmissions were"));
    EXPECT_TRUE(Eventually([] {
      return Outside::Report({"top"})["sandboxes"][0]["traffic"]["activity"] == "stalled";
    }));
  });
}

TEST_P(Counters, OnEfaAreThoseOfThePortSinceTheSandboxFirstUsedIt) {
  const StandIns stand_ins("580.142",
                           absl::StrCat("port_counts=900,900,9,0 driver_id=", RDMA_DRIVER_EFA));
  const Outside outside;
  Confined("", [] {
    BareContext context(RDMA_DRIVER_EFA);
    ASSERT_EQ(context.CreateCq({}), 0);
    ASSERT_EQ(context.CreateQp({}), 0);
    EXPECT_EQ(OwnCounters().at(0)["sent_bytes"], 0);
    Outside::Run(
        {"sh", "-c", "echo 2948,1924,12,0 >/sys/module/standin_nic/parameters/port_counts"},
        User::kRoot);
    EXPECT_THAT(Outside::Rdmashim({"connections"}).out,
                ContainsRegex("standin0 +port +2.0 KiB +1.0 KiB +0 B +0 B +3\n"));
    EXPECT_THAT(OwnMetrics(), ContainsRegex("retransmissions_total\\{[^}]*scope=\"port\"\\} 3\n"));
    EXPECT_THAT(Outside::Rdmashim({"why", Outside::Self()}).out,
                HasSubstr("With any other job's traffic, its ports have sent 2.0 KiB"));
  });
}

TEST(Activity, TellsAStalledJobFromAnIdleOrASuspendedOne) {
  const auto activity = [](pid_t process) {
    const std::string metrics =
        Rdmashim({"status", absl::StrCat("pid:", process), "--prometheus"}).out;
    const size_t end = metrics.find("\"} 1\n", metrics.find("\nrdmashim_activity{"));
    const size_t start = metrics.rfind('"', end - 1) + 1;
    return metrics.substr(start, end - start);
  };
  Tenant idler(User::kRoot, "");
  idler.Say("send", idler.Pair().first, "once");
  ASSERT_NE(idler.Heard(), "");
  EXPECT_EQ(activity(idler.pid()), "unknown");

  const uint16_t port = FreshPort();
  const Words pingpong = {"ibv_rc_pingpong", "-g1", "-n100000000", "-p", std::to_string(port)};
  const Child server({.argv = pingpong, .mode = Mode::kRun});
  ASSERT_TRUE(Eventually([&] { return IsListening(port); }));
  const Child client({.argv = Join(pingpong, {"127.0.0.1"}), .mode = Mode::kRun});
  EXPECT_TRUE(Eventually([&] { return activity(server.pid()) == "moving"; }));
  kill(client.pid(), SIGSTOP);
  EXPECT_TRUE(Eventually([&] { return activity(server.pid()) == "stalled"; }));
  EXPECT_EQ(activity(client.pid()), "suspended");
  EXPECT_EQ(activity(idler.pid()), "idle");
}

}  // namespace
}  // namespace rdmashim::test
