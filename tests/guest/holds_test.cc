// One owner at a time holds a peer's QP, and the kernel's connections win. All is on one node, with
// no agent.
#include <gmock/gmock.h>

#include <csignal>
#include <regex>

#include "tests/guest/devx.h"
#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"
#include "tests/guest/standin.h"
#include "tests/guest/tenant.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

constexpr const char* kSubnet = "rdma.peers = '192.0.2.0/24'";
constexpr const char* kRemoteAddress = "192.0.2.77";

class Holds : public testing::Test {
 protected:
  void TearDown() override {
    const auto left = [] {
      return Shell("ls -d /dev/shm/rdmashim-holds* 2>/dev/null || :") + Traces();
    };
    EXPECT_TRUE(Eventually([&] { return left().empty(); })) << left();
  }

  // What the victim hears of the stranger's attempt on its open connection.
  static std::string Intrude(Tenant& victim, Tenant& stranger, const char* outcome) {
    const std::string target = victim.Pair().first;
    const std::string own = stranger.Make();
    EXPECT_EQ(stranger.Connect(own, target), outcome);
    stranger.Say("send", own, "stranger");
    return victim.Heard();
  }

  static pid_t OnlyBroker() {
    const Json sandboxes = Json::parse(Rdmashim({"status", "--json"}).out)["sandboxes"];
    EXPECT_EQ(sandboxes.size(), 1);
    return sandboxes.at(0).at("broker_pid");
  }
};

TEST_F(Holds, AStrangerReachesAnOpenConnectionNativelyAndFromNoKindOfSandbox) {
  {
    Tenant victim(User::kNobody, std::nullopt);
    Tenant stranger(User::kRoot, std::nullopt);
    EXPECT_THAT(Intrude(victim, stranger, "ok"), HasSubstr(":stranger"));
  }
  Tenant of_user(User::kNobody, kSubnet);
  Tenant of_root(User::kRoot, kSubnet);
  ContainedTenant container;
  ContainedTenant other_container;
  const std::array<Tenant*, 4> all = {&of_user, &of_root, &container, &other_container};
  for (Tenant* victim : all) {
    const std::string target = victim->Pair().first;
    for (Tenant* stranger : all) {
      if (stranger == victim) continue;
      const std::string own = stranger->Make();
      EXPECT_EQ(stranger->Connect(own, target), "EACCES");
      // The NIC ignores the bits above a QP number's 24.
      EXPECT_EQ(stranger->Connect(stranger->Make(), absl::StrCat(std::stoul(target) | 1U << 24)),
                "EACCES");
      stranger->Say("send", own, "stranger");
    }
    EXPECT_EQ(victim->Heard(), "");
  }
  EXPECT_THAT(of_root.End().err, HasSubstr("is in a connection of another job"));
}

TEST_F(Holds, OneOwnersSandboxesShareAHoldAndOneWithNoRuleTakesNone) {
  Tenant first(User::kNobody, kSubnet);
  Tenant second(User::kNobody, kSubnet);
  Tenant without_rule(User::kRoot, "");
  Tenant other(User::kRoot, kSubnet);
  for (Tenant* tenant : {&first, &second, &without_rule})
    EXPECT_EQ(tenant->Connect(tenant->Make(), "300", kRemoteAddress), "ok");
  EXPECT_EQ(without_rule.Connect(without_rule.Make(), "301", kRemoteAddress), "ok");
  EXPECT_EQ(other.Connect(other.Make(), "301", kRemoteAddress), "ok");
  // Another number, or another peer, is another aim.
  EXPECT_EQ(other.Connect(other.Make(), "300", kRemoteAddress), "EACCES");
  EXPECT_EQ(other.Connect(other.Make(), "300", "192.0.2.78"), "ok");
}

TEST_F(Holds, AHoldOutlastsItsBrokerAndEndsWithItsQp) {
  for (const bool is_imposed : {false, true}) {
    std::unique_ptr<Tenant> voluntary =
        is_imposed ? nullptr : std::make_unique<Tenant>(User::kNobody, kSubnet);
    std::optional<ContainedTenant> container;
    Tenant& holder = is_imposed ? container.emplace() : *voluntary;
    ASSERT_EQ(holder.Connect(holder.Make(), "300", kRemoteAddress), "ok");
    const pid_t broker = OnlyBroker();
    kill(broker, SIGKILL);
    ASSERT_TRUE(Eventually([&] { return Rdmashim({"status"}).status == 1; }));

    Tenant other(User::kRoot, kSubnet);
    EXPECT_EQ(other.Connect(other.Make(), "300", kRemoteAddress), "EACCES");
    // Without its broker, a program can end its QPs only by exiting.
    voluntary.reset();
    container.reset();
    EXPECT_TRUE(
        Eventually([&] { return other.Connect(other.Make(), "300", kRemoteAddress) == "ok"; }));
  }
  // The user's next sandbox removes what the dead one has left.
  Tenant next(User::kNobody, kSubnet);
  EXPECT_EQ(next.Connect(next.Make(), "301", kRemoteAddress), "ok");
}

TEST_F(Holds, AGuessThatWasMadeEarlyLosesToTheQpsOwner) {
  for (const bool confined : {false, true}) {
    std::optional<Tenant> native;
    std::optional<ContainedTenant> container;
    Tenant& stranger = confined ? container.emplace() : native.emplace(User::kRoot, std::nullopt);
    ContainedTenant victim;
    const std::string target = victim.Make();
    const std::string partner = victim.Make();
    const std::string own = stranger.Make();
    ASSERT_EQ(stranger.Connect(own, target), "ok");
    EXPECT_EQ(victim.Connect(partner, target), "ok");
    EXPECT_EQ(victim.Connect(target, partner), "ok");
    EXPECT_EQ(stranger.Say("state", own), confined ? "not-ready" : "ready");
    stranger.Say("send", own, "stranger");
    EXPECT_EQ(victim.Heard(), confined ? "" : target + ":stranger");
  }
}

TEST_F(Holds, UnderSelfAQpCannotReceiveUntilNoStrangerIsAimedAtIt) {
  ContainedTenant stranger;
  const SiteFile self("policies/self.toml", "rdma.peers = 'self'");
  ContainedTenant victim([](Bundle& bundle) {
    bundle.spec["annotations"] = {{"rdmashim.policy", "self"}};
  });
  const std::string target = victim.Make();
  const std::string partner = victim.Make();
  const std::string own = stranger.Make();
  ASSERT_EQ(stranger.Connect(own, target), "ok");
  // The partner is not yet connected, and so holds nothing itself.
  ASSERT_EQ(victim.Connect(target, partner), "ok");
  EXPECT_EQ(stranger.Say("state", own), "not-ready");
  EXPECT_EQ(stranger.Connect(stranger.Make(), target), "EACCES");
  ASSERT_EQ(victim.Connect(partner, target), "ok");
  victim.Say("send", partner, "honest");
  EXPECT_EQ(victim.Heard(), target + ":honest");
}

class NvmeOverRdma : public Holds {
 protected:
  // The QPs that the kernel's own are aimed at.
  static Words PeersOfKernel() {
    const std::string listed =
        Shell("rdma resource show qp link rxe0 | grep 'type RC.*comm \\[' || :");
    const std::regex peer("rqpn (\\d+)");
    return {std::sregex_token_iterator(listed.begin(), listed.end(), peer, 1), {}};
  }
  static void Up() { Shell(Source("tests/guest/nvme_over_rdma.sh") + " up"); }

  void TearDown() override {
    Shell(Source("tests/guest/nvme_over_rdma.sh") + " down");
    Holds::TearDown();
  }
};

TEST_F(NvmeOverRdma, NoSandboxReachesItsQps) {
  Up();
  const Words peers = PeersOfKernel();
  ASSERT_GE(peers.size(), 4);
  Tenant native(User::kNobody, std::nullopt);
  Tenant voluntary(User::kNobody, kSubnet);
  ContainedTenant container;
  for (const std::string& peer : peers) {
    EXPECT_EQ(voluntary.Connect(voluntary.Make(), peer), "EACCES");
    EXPECT_EQ(container.Connect(container.Make(), peer), "EACCES");
    EXPECT_EQ(voluntary.Connect(voluntary.Make(), peer, kRemoteAddress), "ok");
  }
  // The kernel's QP takes a native one's packet for its peer's, and finds it out of sequence.
  const auto misplaced = [] {
    return PortCounter("out_of_seq_request") + PortCounter("duplicate_request");
  };
  const long before = misplaced();
  const std::string own = native.Make();
  ASSERT_EQ(native.Connect(own, peers[0]), "ok");
  native.Say("send", own, "stranger");
  EXPECT_TRUE(Eventually([&] { return misplaced() > before; }));
}

TEST_F(NvmeOverRdma, AQpThatWasAimedEarlyIsEndedOnceTheKernelHasConnected) {
  Tenant native(User::kNobody, std::nullopt);
  Tenant confined(User::kNobody, kSubnet);
  // Soft-RoCE hands its numbers out in turn.
  const std::string own = confined.Make();
  const std::string bystander = confined.Make();
  const std::string control = native.Make();
  const std::string guess = absl::StrCat(std::stoi(control) + 1);
  ASSERT_EQ(confined.Connect(own, guess), "ok");
  ASSERT_EQ(confined.Connect(bystander, guess, kRemoteAddress), "ok");
  ASSERT_EQ(native.Connect(control, guess), "ok");
  sleep(1);  // so that it is no check after the connect that finds it
  Up();
  ASSERT_THAT(PeersOfKernel(), testing::Contains(guess));
  EXPECT_TRUE(Eventually([&] { return confined.Say("state", own) == "not-ready"; }));
  EXPECT_EQ(confined.Say("state", bystander), "ready");
  EXPECT_EQ(native.Say("state", control), "ready");
}

RDMASHIM_USER_SUITE(OwnHolds);

TEST_P(OwnHolds, OneEndsWithAResetOrADestroyAndNotWithAnError) {
  const Outside outside;
  Confined(kSubnet, [] {
    const auto rival = [] {
      const Scratch folder;
      const std::string script = "{ echo make; echo connect $1 1 192.0.2.77 300; } | " +
                                 Built("rdmashim") + " run --policy " + folder.Write("p", kSubnet) +
                                 " -- " + Built("qp_puppet") + " rxe0";
      // Its QP will have the next number.
      ibv_pd* pd = ibv_alloc_pd(OpenDevice());
      const uint32_t last =
          CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0))->qp_num;
      return Outside::Run({"sh", "-c", script, "sh", absl::StrCat(last + 1)}, User::kRoot).out;
    };
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    ibv_qp* qp = CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0));
    const auto move_to = [qp](ibv_qp_state state) {
      ibv_qp_attr attr{};
      attr.qp_state = state;
      return ibv_modify_qp(qp, &attr, IBV_QP_STATE);
    };
    ASSERT_EQ(MoveToInit(qp) | MoveToRtr(qp, 300, kRemoteAddress) | move_to(IBV_QPS_ERR), 0);
    EXPECT_THAT(rival(), HasSubstr("\nEACCES"));
    ASSERT_EQ(move_to(IBV_QPS_RESET), 0);
    EXPECT_THAT(rival(), HasSubstr("\nok"));
    ASSERT_EQ(MoveToInit(qp), 0);
    ASSERT_TRUE(Eventually([&] { return MoveToRtr(qp, 300, kRemoteAddress) == 0; }));
    EXPECT_THAT(rival(), HasSubstr("\nEACCES"));
    ASSERT_EQ(ibv_destroy_qp(qp), 0);
    EXPECT_THAT(rival(), HasSubstr("\nok"));
  });
}

// Soft-RoCE takes any attribute from a command that names no state.
TEST_P(OwnHolds, ALiveQpCannotBeTurnedToAHeldOneByItsNumberAlone) {
  std::optional<Tenant> victim;
  if (IsOuter()) {
    victim.emplace(User::kRoot, kSubnet);
    ASSERT_EQ(victim->Connect(victim->Make(), "300", kRemoteAddress), "ok");
  }
  NativeAndConfined(kSubnet, [](bool confined) {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    ibv_qp* qp = CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0));
    ASSERT_EQ(MoveToInit(qp) | MoveToRtr(qp, 301, kRemoteAddress) | MoveToRts(qp), 0);
    ibv_qp_attr attr{};
    attr.dest_qp_num = 300;
    EXPECT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_DEST_QPN), confined ? EACCES : 0);
  });
}

TEST_P(OwnHolds, DevxIsHeldToThemToo) {
  const StandIns stand_ins;
  const int lid = std::stoi(ReadFile("/sys/class/infiniband/standin0/ports/1/lid"), nullptr, 16);
  const std::string rule = absl::StrCat("rdma.peers = 'lid:", lid, "'");
  Tenant victim(kStandInNic);
  if (IsOuter()) {
    victim.Start(
        {.argv = {"sh", "-c", "exec " + victim.command}, .mode = Mode::kRun, .policy = rule});
    ASSERT_EQ(victim.Say("connect", victim.Make(), 0, "self", 300), "ok");
  }
  NativeAndConfined(rule, [lid](bool confined) {
    const DevxQp qp(OpenDevx());
    EXPECT_EQ(qp.Connect({{kLid, lid}, {"remote_qpn", 301}}), 0);
    EXPECT_EQ(qp.Connect({{kLid, lid}, {"remote_qpn", 300}}), confined ? EACCES : 0);
  });
}

}  // namespace
}  // namespace rdmashim::test
