// Peers by their owners, on one node: "self", a container's own addresses, and the agent's names.
// `./dev interop` has two nodes and the real engines.
#include <gmock/gmock.h>

#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "tests/guest/devx.h"
#include "tests/guest/named_owners.h"
#include "tests/guest/outside.h"
#include "tests/guest/siw.h"
#include "tests/guest/standin.h"
#include "tests/guest/tenant.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kSelf = "rdma.peers = 'self'";

TEST(Self, IsTheSameUserInAnySandboxOrInNone) {
  Tenant first(User::kNobody, kSelf);
  Tenant second(User::kNobody, kSelf);
  Tenant native(User::kNobody, std::nullopt);
  Tenant of_root(User::kRoot, kSelf);
  Tenant by_address(User::kRoot, "rdma.peers = '192.0.2.1'");
  ContainedTenant container;
  EXPECT_EQ(Meet(first, second), "ok ok");
  EXPECT_EQ(Meet(first, native), "ok ok");
  EXPECT_EQ(Meet(by_address, native), "ok ok");
  EXPECT_EQ(Meet(first, of_root), "EACCES EACCES");
  EXPECT_EQ(Meet(first, by_address), "EACCES ok");
  // A container's processes may have root's id, and are another owner's all the same.
  EXPECT_EQ(Meet(of_root, container), "EACCES ok");
  // No QP has that number yet, and any owner's may get it.
  EXPECT_EQ(first.Connect(first.Make(), "900000"), "EACCES");
  EXPECT_THAT(first.End().err, HasSubstr("does not name the owner of the peer at 192.0.2.1"));
}

TEST(Self, HoldsThroughRdmaCm) {
  for (const User client : {User::kNobody, User::kRoot}) {
    const uint16_t port = FreshPort();
    const Words rping = {"timeout",          "20", "rping", "-a", kAddress0, "-p",
                         absl::StrCat(port), "-C", "1",     "-v"};
    const Pair pair = RunPair({.argv = Join(rping, {"-s"}), .user = User::kNobody, .policy = kSelf},
                              {.argv = Join(rping, {"-c"}), .user = client, .policy = ""}, port);
    EXPECT_EQ(absl::StrContains(pair.server.out, "ping data"), client == User::kNobody)
        << pair.server;
  }
}

TEST(Self, ApplyCutsTheConnectionsOfOtherOwnersAlone) {
  for (const char* before : {"", "rdma.peers = '192.0.2.1'"}) {
    Tenant job(User::kNobody, before);
    Tenant stranger(User::kRoot, std::nullopt);
    const std::string kept = job.Pair().first;
    const std::string lost = job.Make();
    ASSERT_EQ(job.Connect(lost, stranger.Make()), "ok");
    const Scratch folder;
    const Words apply = {"apply", absl::StrCat("pid:", job.pid()), folder.Write("p", kSelf)};
    EXPECT_THAT(Rdmashim(Join(apply, {"--dry-run"})).out, HasSubstr("1 connection would be cut"));
    EXPECT_THAT(Rdmashim(apply).out, HasSubstr("1 connection cut"));
    EXPECT_EQ(job.Say("state", kept), "ready");
    EXPECT_EQ(job.Say("state", lost), "not-ready");
    // The one that is kept has its hold from now on.
    Tenant late(User::kRoot, "rdma.peers = '192.0.2.1'");
    EXPECT_EQ(late.Connect(late.Make(), kept), "EACCES");
  }
}

TEST(Self, IsLearntOnlyOfTheSameOwner) {
  for (const User other : {User::kNobody, User::kRoot}) {
    const Log log;
    {
      Tenant job(User::kNobody, log.Keys());
      Tenant peer(other, std::nullopt);
      ASSERT_EQ(Meet(job, peer), "ok ok");
    }
    ASSERT_EQ(log.Summaries().size(), 1);
    EXPECT_THAT(
        Rdmashim({"learn", "--from", log.path(), "-o", "-"}).out,
        HasSubstr(other == User::kNobody ? "peers = [\"self\"]" : "peers = [\"192.0.2.1\"]"));
  }
}

RDMASHIM_USER_SUITE(OwnQps);

// The kernel finds the first by no port, and names no creator of the second.
TEST_P(OwnQps, AreFoundBeforeTheyHaveAPortAndAfterTheirThreadsHaveExited) {
  const Outcome outcome = Confined(kSelf, [] {
    std::array<ibv_qp*, 2> qps{};
    std::thread([&] {
      ibv_pd* pd = ibv_alloc_pd(OpenDevice());
      for (ibv_qp*& qp : qps) qp = CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0));
    }).join();
    for (const size_t one : {0, 1})
      EXPECT_EQ(MoveToInit(qps[one]) | MoveToRtr(qps[one], qps[1 - one]->qp_num), 0);
  });
  EXPECT_THAT(outcome.Messages(), IsEmpty());
}

TEST_P(OwnQps, OfDevxAreFoundByFirmwaresWord) {
  const StandIns stand_ins;
  const int lid = std::stoi(ReadFile("/sys/class/infiniband/standin0/ports/1/lid"), nullptr, 16);
  NativeAndConfined(kSelf, [lid](bool confined) {
    ibv_context* context = OpenDevx();
    const DevxQp one(context);
    const DevxQp other(context);
    EXPECT_EQ(one.Connect({{kLid, lid}, {"remote_qpn", other.number}}), 0);
    EXPECT_EQ(other.Connect({{kLid, lid}, {"remote_qpn", other.number + 1000}}),
              confined ? EACCES : 0);
  });
}

// Two network namespaces that each have a macvlan on rxe0's link, and one that has no address.
class OwnSources : public testing::Test {
 protected:
  static std::function<void(Bundle&)> In(const std::string& network,
                                         const Json& annotations = Json::object()) {
    return [=](Bundle& bundle) {
      bundle.spec["linux"]["namespaces"].push_back(
          {{"type", "network"}, {"path", "/run/netns/" + network}});
      bundle.spec["annotations"] = annotations;
    };
  }

  // The addresses that it can find in the GID table, and those from which it can connect.
  static std::string Tries(const std::function<void(Bundle&)>& edit, bool wrapped = true) {
    std::string script;
    for (const char* address : {kAddress0, "192.0.2.11", "192.0.2.12"}) {
      const std::string index =
          Shell(absl::StrCat("echo find ", address, " | ", Built("qp_puppet"), " rxe0"));
      absl::StrAppend(&script, "echo find ", address,
                      " >&3; read found <&4; echo make >&3; read qp <&4; ", "echo connect $qp ",
                      std::stoi(index), " 192.0.2.11 300 >&3; read done <&4; ",
                      "case $found$done in [0-9]*ok) echo ", address,
                      ";; ENOENTEACCES) ;; *) echo $found $done;; esac; ");
    }
    Bundle bundle("crun", {kNode0},
                  "mkfifo /tmp/in /tmp/out; /tmp/qp_puppet rxe0 </tmp/in >/tmp/out & exec "
                  "3>/tmp/in 4</tmp/out; " +
                      script);
    bundle.Mount(Built("qp_puppet"), "/tmp/qp_puppet");
    edit(bundle);
    return bundle.Run(wrapped).out;
  }

 private:
  const HostChange networks_{
      "link=$(cat /sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/0); ip netns add bare; for n "
      "in 11 12; do "
      "ip netns add pod$n; ip link add own link $link netns pod$n type macvlan mode bridge; "
      "ip -n pod$n address add 192.0.2.$n/24 dev own; ip -n pod$n link set own up; done; "
      "until grep -qs c000:020c /sys/class/infiniband/rxe0/ports/1/gids/?; do sleep 0.1; done",
      "for n in 11 12; do ip -n pod$n link del own; ip netns del pod$n; done; ip netns del bare"};
};

TEST_F(OwnSources, AContainerHasThoseOfItsNetworkNamespaceIfThatHasAny) {
  const std::string all = "192.0.2.1\n192.0.2.11\n192.0.2.12\n";
  EXPECT_EQ(Tries(In("pod11"), false), all);
  EXPECT_EQ(Tries(In("pod11")), "192.0.2.11\n");
  EXPECT_EQ(Tries([](Bundle& /*on_the_hosts*/) {}), "192.0.2.1\n");
  EXPECT_EQ(Tries(In("bare")), all);
  const SiteFile accepts("policy.toml", "accept = 'shared_sources'");
  EXPECT_EQ(Tries(In("pod11")), all);
}

TEST_F(OwnSources, APodWithNoneHasItsNodesAlone) {
  EXPECT_EQ(Tries([](Bundle& bundle) {
              In("bare", {{"io.kubernetes.cri.sandbox-id", bundle.id},
                          {"io.kubernetes.cri.sandbox-namespace", "physics"},
                          {"io.kubernetes.cri.sandbox-name", "train"}})(bundle);
              bundle.root += "/k8s.io";
            }),
            "192.0.2.1\n");
}

TEST_F(NamedOwners, AJobIsAllItsComponentsAndNoOtherOfItsUser) {
  Tenant& leader = Job(1, "'job'", {"--heterogeneous=1", "--index=0"});
  Tenant& component = Job(2, "'job'", {"--heterogeneous=1", "--index=1"});
  Tenant& other = Job(3, "'job'");
  Tenant& of_account = Job(4, "'account'");
  leader.Pair();
  EXPECT_EQ(Meet(leader, component), "ok ok");
  EXPECT_EQ(Meet(leader, other), "EACCES EACCES");
  EXPECT_EQ(Meet(of_account, other), "ok EACCES");
  Tenant outside(User::kRoot, std::nullopt);
  EXPECT_EQ(Meet(of_account, outside), "EACCES ok");
  EXPECT_THAT(RefusalsOf("job:3")[0].value("reason", ""), HasSubstr("does not name the owner"));
}

TEST_F(NamedOwners, ADeclarationEndsAnEarlyGuessAndAPeerThatEndsIsCut) {
  Tenant& victim = Job(1, "'user'");
  Tenant& partner = Job(2, "'user'");
  Tenant& stranger = Job(3, "'192.0.2.1'");
  const std::string target = victim.Make();
  const std::string theirs = partner.Make();
  const std::string guess = stranger.Make();
  ASSERT_EQ(stranger.Connect(guess, target), "ok");
  ASSERT_EQ(victim.Connect(target, theirs), "ok");
  EXPECT_EQ(stranger.Say("state", guess), "not-ready");
  EXPECT_EQ(stranger.Connect(stranger.Make(), target), "EACCES");
  ASSERT_EQ(partner.Connect(theirs, target), "ok");
  partner.Say("send", theirs, "honest");
  EXPECT_EQ(victim.Heard(), target + ":honest");

  // An agent that has restarted knows of it from the broker.
  agent_.reset();
  StartAgent();
  const std::string own = victim.Pair().first;
  EXPECT_EQ(victim.Say("state", target), "ready");
  partner.Say("close");
  Hooks({"epilog", "--job=2"});
  EXPECT_TRUE(Eventually([&] { return victim.Say("state", target) == "not-ready"; }));
  EXPECT_EQ(victim.Say("state", own), "ready");
}

TEST_F(NamedOwners, EachConnectOfOneQuestionHasItsOwnOwner) {
  Tenant& leader = Job(1, "'job'", {"--heterogeneous=1", "--index=0"});
  Tenant& component = Job(2, "'job'", {"--heterogeneous=1", "--index=1"});
  Tenant& other = Job(3, "'192.0.2.1'");
  ASSERT_EQ(Meet(leader, component), "ok ok");
  const auto number = [](Tenant& of) -> uint32_t { return std::stoul(of.Make()); };
  const std::vector<control::QpPair> connects = {{number(other), number(leader)},
                                                 {number(component), number(leader)},
                                                 {900'000, number(leader)},
                                                 {number(component), number(leader)}};
  const auto [owners, findings] = Declare(SandboxOf("job:1+0"), connects);
  std::vector<bool> of_job;
  std::vector<bool> reserved;
  for (size_t i = 0; i < connects.size(); ++i) {
    const std::optional<uint32_t> owner = findings.at(i).owner;
    of_job.push_back(owner && absl::StrContains(owners.at(*owner).names, "job"));
    reserved.push_back(other.Connect(other.Make(), absl::StrCat(*connects[i].own_qp)) == "EACCES");
  }
  EXPECT_THAT(of_job, testing::ElementsAre(false, true, false, true));
  EXPECT_EQ(reserved, of_job);
}

TEST_F(NamedOwners, ALongQuestionIsAnsweredInItsOrder) {
  Tenant& one = Job(1, "'user'");
  Tenant& partner = Job(2, "'user'");
  ASSERT_EQ(Meet(one, partner), "ok ok");
  const auto present = static_cast<uint32_t>(std::stoul(partner.Make()));
  std::vector<control::QpPair> connects(control::kMostConnects);
  for (uint32_t i = 0; i < connects.size(); ++i) connects[i] = {i % 7 < 3 ? present : 900'000 + i};
  const control::Owners answer = Declare(SandboxOf("job:1"), connects);
  for (size_t i = 0; i < connects.size(); ++i)
    EXPECT_EQ(answer.findings.at(i).owner.has_value(), connects[i].peer_qp == present) << i;
}

// The kernel knows neither number, so only the other declaration can tell whose the QP is.
TEST_F(NamedOwners, DeclarationsThatCrossVouchForEachOtherOnlyIfTheyMirrorAndHold) {
  ASSERT_EQ(Meet(Job(1, "'user'"), Job(2, "'user'")), "ok ok");
  const std::array<std::string, 2> sandboxes = {SandboxOf("job:1"), SandboxOf("job:2")};
  const auto count_found = [&](const std::array<control::QpPair, 2>& connects) {
    std::array<UniqueFd, 2> links;
    for (const int end : {0, 1}) AnswerOn(links[end] = SendQuestion(sandboxes[end], {{1}}));
    kill(agent_->pid(), SIGSTOP);
    for (const int end : {0, 1})
      links[end] = SendQuestion(sandboxes[end], {connects[end]}, std::move(links[end]));
    kill(agent_->pid(), SIGCONT);
    return std::ranges::count_if(links, [](const UniqueFd& link) {
      return AnswerOn(link).findings.at(0).owner.has_value();
    });
  };
  EXPECT_GE(count_found({{{900'001, 900'002, true}, {900'002, 900'001, true}}}), 1);
  EXPECT_EQ(count_found({{{900'001, 900'002, false}, {900'002, 900'001, false}}}), 0);
  EXPECT_EQ(count_found({{{900'001, 900'002, true}, {900'002, 900'003, true}}}), 0);
}

TEST_F(NamedOwners, AReservationGoesAfterItsQpUnlessAnotherRestsOnIt) {
  Tenant& one = Job(1, "'user'");
  Tenant& partner = Job(2, "'user'");
  Tenant& stranger = Job(3, "'192.0.2.1'");
  const std::string abandoned = partner.Make();
  const std::string taken = one.Make();
  const std::string untaken = one.Make();
  ASSERT_EQ(one.Connect(taken, abandoned) + one.Connect(untaken, abandoned), "okok");
  ASSERT_EQ(partner.Connect(partner.Make(), taken), "ok");
  ASSERT_EQ(partner.Say("destroy", abandoned), "ok");
  ASSERT_EQ(stranger.Connect(stranger.Make(), untaken), "EACCES");

  // The agent looks for stale ones once it has made so many.
  constexpr uint32_t kPrunedAt = 8192;
  const std::string sandbox = SandboxOf("job:1");
  std::vector<control::QpPair> connects(control::kMostConnects,
                                        {static_cast<uint32_t>(std::stoul(partner.Make()))});
  for (uint32_t made = 0; made < kPrunedAt;) {
    for (control::QpPair& connect : connects) connect.own_qp = 1'000'000 + made++;
    Declare(sandbox, connects);
  }
  EXPECT_TRUE(Eventually([&] { return stranger.Connect(stranger.Make(), untaken) == "ok"; }));
  EXPECT_EQ(stranger.Connect(stranger.Make(), taken), "EACCES");
}

TEST_F(NamedOwners, TheAgentFindsTheQpsOfADeviceThatHasBeenMadeAgain) {
  const HostChange link(
      "ip link add rd2 type dummy; ip address add 203.0.113.1/24 dev rd2; ip link set rd2 up",
      "ip link del rd2");
  device_ = "rxe2";
  for (const int id : {1, 3}) {
    const HostChange device("rdma link add rxe2 type rxe netdev rd2; chmod 666 /dev/infiniband/*",
                            "rdma link del rxe2");
    Tenant& one = Job(id, "'user'");
    Tenant& other = Job(id + 1, "'user'");
    EXPECT_EQ(Meet(one, other, "203.0.113.1"), "ok ok") << id;
    for (Tenant* job : {&one, &other}) job->Say("close");
  }
}

TEST_F(NamedOwners, WithoutItsAgentAJobKeepsItsConnectionsAndMakesNoneThatNeedIt) {
  Tenant& one = Job(1, "'account'");
  Tenant& other = Job(2, "'account'");
  const std::string ours = one.Make();
  const std::string theirs = other.Make();
  ASSERT_EQ(one.Connect(ours, theirs) + other.Connect(theirs, ours), "okok");
  agent_.reset();
  EXPECT_EQ(Meet(one, other), "ETIMEDOUT ETIMEDOUT");
  EXPECT_THAT(RefusalsOf("job:1")[0].value("reason", ""),
              HasSubstr("rdmashim-agent is not running"));
  one.Pair();
  other.Say("send", theirs, "still");
  EXPECT_EQ(one.Heard(), ours + ":still");
  StartAgent();
  EXPECT_EQ(Meet(one, other), "ok ok");
}

class IwarpOwners : public NamedOwners {
  const Siw device_;
};

TEST_F(IwarpOwners, TheAgentSaysWhoseATcpPortIs) {
  const std::array<Words, 3> jobs = {Words{"--heterogeneous=1", "--index=0"},
                                     Words{"--heterogeneous=1", "--index=1"}, Words{}};
  for (const int id : {1, 2, 3}) Job(id, "'job'", jobs[id - 1]);
  for (const int client : {2, 3}) {
    const uint16_t port = FreshPort();
    const auto rping = [&](int id, const char* side) {
      const Words step = {"step", absl::StrCat("--job=", id),
                          absl::StrCat("--rdma-policy=job", id)};
      const std::string script =
          absl::StrCat("exec timeout 10 rping -v -C 1 -a ", kSiwAddress, " -p ", port, " ", side);
      return Launch{.argv = Standin(Join(Join(step, jobs[id - 1]), {script})),
                    .mode = Mode::kNative};
    };
    const Pair pair = RunPair(rping(1, "-s"), rping(client, "-c"), port);
    EXPECT_EQ(absl::StrContains(pair.client.out, "ping data"), client == 2) << pair.client;
    EXPECT_EQ(RefusalsOf(absl::StrCat("job:", client)).empty(), client == 2);
  }
}

}  // namespace
}  // namespace rdmashim::test
