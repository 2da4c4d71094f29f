// The Kubernetes directory, with a stand-in for the API server and in virtual time.
#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "agent/leases/claims.h"
#include "agent/leases/lease_directory.h"
#include "agent/leases/locator.h"
#include "agent/leases/pod.h"
#include "tests/agent/leases/standin_cluster.h"

namespace rdmashim::test {
namespace {

using agent::Resident;
using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

constexpr absl::Duration kMoment = absl::Milliseconds(50);
constexpr const char* kJobUid = "batch.kubernetes.io/controller-uid";

// One node's directory, and what it has told the brokers.
struct Agent : agent::Directory::Listener {
  Agent(StandInCluster& cluster, VirtualLoop& loop, std::string name)
      : loop(loop), name(std::move(name)), api(cluster, loop) {
    cluster.PutNode(this->name);
    Restart(true);
  }

  void Restart(bool is_needed) {
    told.clear();
    directory = agent::LeaseDirectory::Make(loop, api, {name, name + ":9478", "system"});
    directory->Start(*this);
    directory->SetNeeded(is_needed);
  }

  void IdentityChanged(const Resident& local) override { changed.push_back(local); }
  void AddressChanged(const std::string& local, const control::Address& address,
                      const std::optional<Resident>& pod) override {
    if (pod) return void(told[local][address] = *pod);
    told[local].erase(address);
    cuts.emplace_back(address, loop.Now());
  }

  std::vector<std::string> PeersOf(const std::string& sandbox) {
    std::vector<std::string> peers;
    for (const auto& [address, pod] : told[sandbox]) peers.push_back(pod.sandbox);
    return peers;
  }

  VirtualLoop& loop;
  std::string name;
  StandInCluster::Client api;
  std::unique_ptr<agent::LeaseDirectory> directory;
  std::map<std::string, std::map<control::Address, Resident>> told;
  std::vector<std::pair<control::Address, absl::Time>> cuts;
  std::vector<Resident> changed;
};

// Its sandbox has its name.
struct PodSpec {
  std::string name;
  uint32_t address = 0;  // none if it is 0
  json labels = {{kJobUid, "j"}};
  std::vector<std::string> entries = {"job"};
  std::string space = "a";
};

template <typename T>
using Answer = std::shared_ptr<std::optional<absl::StatusOr<T>>>;

class LeaseDirectory : public testing::Test {
 protected:
  // It checks that the answer comes once, and not before the call has returned.
  template <typename T, typename Call>
  Answer<T> Ask(Call call) {
    const auto answer = std::make_shared<std::optional<absl::StatusOr<T>>>();
    call([answer](absl::StatusOr<T> result) {
      EXPECT_FALSE(answer->has_value());
      *answer = std::move(result);
    });
    EXPECT_FALSE(answer->has_value());
    return answer;
  }

  template <typename T>
  absl::StatusOr<T> Await(const Answer<T>& answer) {
    for (int step = 0; step < 60'000 && !*answer; ++step) loop.Run(absl::Milliseconds(1));
    return answer->value_or(absl::DeadlineExceededError("no answer in a minute"));
  }

  Answer<Resident> Announce(Agent& agent, const PodSpec& pod) {
    control::Announcement announcement = {pod.name, pod.entries};
    if (pod.address != 0) announcement.addresses = {AddressNumber(pod.address)};
    return Ask<Resident>([&](const auto& done) {
      agent.directory->Admit(EntryOfPod(pod.space, pod.name, pod.name), announcement, done);
    });
  }

  Answer<Resident> Launch(Agent& agent, const PodSpec& pod) {
    cluster.PutPod(pod.space, pod.name, agent.name, {{"labels", pod.labels}});
    return Announce(agent, pod);
  }

  policy::Identity Start(Agent& agent, const PodSpec& pod) {
    const absl::StatusOr<Resident> resident = Await(Launch(agent, pod));
    EXPECT_EQ(resident.status(), absl::OkStatus()) << pod.name;
    loop.Run(kMoment);
    return resident.value_or(Resident()).identity;
  }

  Answer<agent::Directory::Location> Seek(Agent& agent, const std::string& local, uint32_t address,
                                          bool afresh = true) {
    return Ask<agent::Directory::Location>([&](const auto& done) {
      agent.directory->Locate(local, AddressNumber(address), afresh, done);
    });
  }

  // The pod's sandbox, the agents' endpoints, or the error.
  std::string Who(const Answer<agent::Directory::Location>& answer) {
    const auto location = Await(answer);
    if (!location.ok()) return location.status().ToString();
    std::string text = location->pod ? location->pod->sandbox : "";
    for (const agent::ClusterNode& node : location->nodes) text += node.endpoint + " ";
    return text;
  }

  std::vector<std::string> Holders() const {
    std::vector<std::string> holders;
    for (const json& lease : cluster.Leases()) holders.push_back(lease["spec"]["holderIdentity"]);
    return holders;
  }

  static std::string PathOf(uint32_t address) {
    return agent::LeasePaths("system").Of(AddressNumber(address));
  }

  VirtualLoop loop;
  StandInCluster cluster{loop};
  Agent one{cluster, loop, "node1"};
  Agent two{cluster, loop, "node2"};
  Agent three{cluster, loop, "node3"};
};

TEST_F(LeaseDirectory, FindsEachKindOfJobByItsOutermostLabel) {
  // Two pods of one job differ in what their controller makes it of.
  const std::vector<std::pair<json, std::string>> kinds = {
      {{{"jobset.sigs.k8s.io/jobset-uid", "u"}, {"jobset.sigs.k8s.io/jobset-name", "n"}},
       "a/JobSet/u"},
      {{{"jobset.sigs.k8s.io/jobset-name", "n"}}, "a/JobSet/n"},
      {{{"leaderworkerset.sigs.k8s.io/group-key", "k"}, {"leaderworkerset.sigs.k8s.io/name", "n"}},
       "a/LeaderWorkerSet/k"},
      {{{"training.kubeflow.org/job-name", "n"}, {"training.kubeflow.org/operator-name", "mpi"}},
       "a/Kubeflow/n/mpi"},
      {{{"training.kubeflow.org/job-name", "n"}, {"training.kubeflow.org/operator-name", "torch"}},
       "a/Kubeflow/n/torch"},
      {{{"ray.io/cluster", "n"}, {"volcano.sh/job-name", "n"}}, "a/RayCluster/n"},
      {{{"volcano.sh/job-name", "n"}}, "a/Volcano/n"},
      {{{kJobUid, "u"}, {"batch.kubernetes.io/job-name", "n"}}, "a/Job/u"},
      {{{"batch.kubernetes.io/job-name", "n"}}, "a/Job/n"}};
  uint32_t address = 0;
  for (const auto& [labels, job] : kinds) {
    json inner = labels;
    if (!job.starts_with("a/Job/")) inner[kJobUid] = "inner";
    const std::string first = absl::StrCat("p", ++address);
    EXPECT_EQ(Start(one, {first, address, labels}).job, job);
    const std::string second = absl::StrCat("p", ++address);
    EXPECT_EQ(Start(two, {second, address, inner}).job, job);
    EXPECT_THAT(one.PeersOf(first), ElementsAre(first, second));
    EXPECT_THAT(two.PeersOf(second), ElementsAre(first, second));
  }
  EXPECT_NE(Start(one, {"x", 100, json::object()}).job,
            Start(one, {"y", 101, {{kJobUid, ""}}}).job);
  EXPECT_THAT(one.PeersOf("x"), ElementsAre("x"));
}

TEST_F(LeaseDirectory, ForgedLabelsAndAnnotationsGainNothingOutsideTheNamespace) {
  const policy::Identity victim = Start(one, {"victim", 1});
  const json lease = cluster.Leases().at(0)["metadata"];
  json forged = {{"labels", lease["labels"]}, {"annotations", lease["annotations"]}};
  forged["labels"].update({{kJobUid, "j"}, {"kubernetes.io/metadata.name", "a"}});
  forged["annotations"]["k8s.v1.cni.cncf.io/network-status"] = R"([{"ips": ["10.0.0.9"]}])";
  forged["namespace"] = "a";
  cluster.PutPod("b", "forger", "node2", forged);
  const auto forger = Await(Announce(two, {.name = "forger", .address = 2, .space = "b"}));
  ASSERT_TRUE(forger.ok());
  EXPECT_EQ(policy::NamesOf(forger->identity, victim, {{"pods:a/"}}), "");
  EXPECT_THAT(Holders(), ElementsAre("a/victim", "b/forger"));
  EXPECT_EQ(Who(Seek(one, "victim", 2)), "");
  EXPECT_EQ(Who(Seek(two, "forger", 1)), "");
  EXPECT_THAT(one.PeersOf("victim"), ElementsAre("victim"));

  // Within the namespace, the same labels do join the job.
  cluster.PutPod("a", "insider", "node2", forged);
  ASSERT_TRUE(Await(Announce(two, {"insider", 3})).ok());
  EXPECT_EQ(Who(Seek(one, "victim", 3)), "insider");
}

TEST_F(LeaseDirectory, AVoluntarySandboxIsNoPod) {
  cluster.PutPod("a", "p", "node1", json::object());
  control::Entry entry = EntryOfPod("a", "p", "own");
  entry.imposed = false;
  loop.Run(kMoment);
  const size_t watches = cluster.OpenWatches();
  const auto admit = [&](const auto& done) {
    one.directory->Admit(entry, {"own", {"pods:b/"}, {AddressNumber(1)}}, done);
  };
  ASSERT_TRUE(Await(Ask<Resident>(admit)).ok());
  EXPECT_THAT(Holders(), IsEmpty());
  EXPECT_EQ(cluster.OpenWatches(), watches);
}

TEST_F(LeaseDirectory, FollowsOnlyTheSetsThatEntriesName) {
  Start(one, {"by-job", 1});
  Start(two, {.name = "wide", .address = 2, .entries = {"job", "namespace", "pods:store/app=s3"}});
  const Traffic before = one.api.traffic;
  Start(three, {"other-job", 3, {{kJobUid, "k"}}});
  Start(three, {"s3", 4, {{"app", "s3"}}, {}, "store"});
  Start(three, {.name = "stranger", .address = 5, .space = "b"});
  EXPECT_EQ(one.api.traffic.bytes, before.bytes);
  EXPECT_THAT(one.PeersOf("by-job"), ElementsAre("by-job", "wide"));
  EXPECT_THAT(two.PeersOf("wide"), ElementsAre("by-job", "wide", "other-job", "s3"));
  EXPECT_EQ(two.told["wide"][AddressNumber(4)].identity.labels.at("app"), "s3");
  EXPECT_EQ(two.api.traffic.watches, 4);  // its pods, its Leases and two namespaces

  // A narrower rule keeps the peers that it still names.
  ASSERT_TRUE(Await(Announce(two, {"wide", 2})).ok());
  EXPECT_THAT(two.PeersOf("wide"), ElementsAre("by-job", "wide"));
  EXPECT_EQ(two.cuts.size(), 2);
  const size_t watches = cluster.OpenWatches();
  two.directory->Forget("wide");
  loop.Run(kMoment);
  EXPECT_EQ(cluster.OpenWatches(), watches - 1);
}

TEST_F(LeaseDirectory, DoesNothingUntilARuleNamesOwnersAndCleansUpAfterIt) {
  for (Agent* agent : {&one, &two, &three}) agent->Restart(false);
  one.directory->SetNodeAddresses({AddressNumber(9)});
  EXPECT_EQ(Start(one, {.name = "p", .address = 1, .entries = {}}).space, "a");
  one.directory->ForgetAllBut({"p"});
  EXPECT_EQ(Who(Seek(one, "p", 2)), "");
  loop.Run(absl::Hours(1));
  EXPECT_EQ(one.api.traffic.Requests(), 0);
  EXPECT_TRUE(one.directory->IsCurrent());

  one.directory->SetNeeded(true);
  loop.Run(kMoment);
  EXPECT_THAT(Holders(), ElementsAre("a/p", "node1"));
  ASSERT_EQ(one.changed.size(), 1);
  EXPECT_EQ(one.changed[0].identity.job, "a/Job/j");

  one.directory->SetNeeded(false);
  loop.Run(agent::kWithdrawnTime + kMoment);
  EXPECT_THAT(Holders(), IsEmpty());
  EXPECT_EQ(cluster.OpenWatches(), 0);

  // A broker may have read a file before its agent has.
  Start(two, {"q", 2});
  EXPECT_THAT(Holders(), ElementsAre("a/q"));
}

TEST_F(LeaseDirectory, FollowsAPodThatIsRelabelled) {
  Start(one, {"stays", 1});
  Start(two, {"moves", 2});
  Start(three, {"other", 3, {{kJobUid, "k"}}});
  cluster.PutPod("a", "moves", "node2", {{"labels", {{kJobUid, "k"}}}});
  loop.Run(kMoment);
  ASSERT_EQ(two.changed.size(), 1);
  EXPECT_EQ(two.changed[0].identity.job, "a/Job/k");
  EXPECT_THAT(one.PeersOf("stays"), ElementsAre("stays"));
  EXPECT_THAT(two.PeersOf("moves"), ElementsAre("moves", "other"));
  EXPECT_THAT(three.PeersOf("other"), ElementsAre("moves", "other"));

  const int64_t writes = two.api.traffic.writes;
  for (int turn = 1; turn <= 300; ++turn, loop.Run(absl::Milliseconds(10)))
    cluster.PutPod("a", "moves", "node2", {{"labels", {{kJobUid, absl::StrCat(turn)}}}});
  loop.Run(absl::Seconds(1));
  EXPECT_LE(two.api.traffic.writes - writes, 4);
  EXPECT_EQ(two.changed.back().identity.job, "a/Job/300");
}

TEST_F(LeaseDirectory, CutsAnAddressBeforeItsNextOwnerStarts) {
  Start(one, {"peer", 1});
  Start(two, {"first", 2});
  const absl::Time ended = loop.Now();
  two.directory->Forget("first");
  ASSERT_TRUE(Await(Launch(three, {.name = "next", .address = 2, .space = "b"})).ok());
  ASSERT_EQ(one.cuts.size(), 1);
  EXPECT_LT(one.cuts[0].second - ended, kMoment);
  EXPECT_GE(loop.Now() - ended, agent::kWithdrawnTime);
  loop.Run(absl::Minutes(1));
  EXPECT_THAT(Holders(), ElementsAre("a/peer", "b/next"));

  // On one node too, and a Lease that nobody claims goes.
  three.directory->Forget("next");
  const absl::Time again = loop.Now();
  ASSERT_TRUE(Await(Launch(three, {"third", 2})).ok());
  EXPECT_GE(loop.Now() - again, agent::kWithdrawnTime);
  three.directory->Forget("third");
  loop.Run(agent::kWithdrawnTime + kMoment);
  EXPECT_THAT(Holders(), ElementsAre("a/peer"));
  const absl::Time free = loop.Now();
  ASSERT_TRUE(Await(Launch(two, {"fourth", 2})).ok());
  EXPECT_LT(loop.Now() - free, kMoment);
}

TEST_F(LeaseDirectory, AnAgentThatIsCutOffKnowsItInTimeForAHandOver) {
  Start(one, {"peer", 1});
  Start(two, {"first", 2});
  one.api.SetCut(true);
  two.directory->Forget("first");
  const auto next = Launch(three, {.name = "next", .address = 2, .space = "b"});
  loop.Run(agent::kLongestSilence);
  EXPECT_FALSE(one.directory->IsCurrent());
  loop.Run(agent::kHandOverTime);
  EXPECT_FALSE(next->has_value());
  EXPECT_TRUE(Await(next).ok());
  EXPECT_THAT(Who(Seek(one, "peer", 2, false)), HasSubstr("UNAVAILABLE: the agent cannot learn"));

  one.api.SetCut(false);
  loop.Run(absl::Seconds(20));
  EXPECT_TRUE(one.directory->IsCurrent());
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer"));
}

TEST_F(LeaseDirectory, ALiveHolderKeepsItsAddress) {
  Start(one, {"holder", 1});
  one.directory->SetNodeAddresses({AddressNumber(9)});
  loop.Run(kMoment);
  for (Agent* agent : {&one, &two}) {
    for (const uint32_t address : {1U, 9U}) {
      const absl::Status status =
          Await(Launch(*agent, {.name = "late", .address = address, .space = "b"})).status();
      EXPECT_TRUE(absl::IsAlreadyExists(status)) << status;
      EXPECT_THAT(status.ToString(), testing::Not(HasSubstr("holder")));
      agent->directory->Forget("late");
    }
  }
  two.directory->SetNodeAddresses({AddressNumber(1)});
  loop.Run(absl::Minutes(5));
  EXPECT_THAT(Holders(), ElementsAre("a/holder", "node1"));
  EXPECT_THAT(one.cuts, IsEmpty());
}

TEST_F(LeaseDirectory, OfTwoThatClaimAtOnceOneWins) {
  for (const uint32_t address : {1U, 2U}) {
    // The second address is being handed over.
    if (address == 2) Start(three, {"earlier", 2}), three.directory->Forget("earlier");
    const auto first = Launch(one, {absl::StrCat("p", address), address});
    const auto second = Launch(two, {absl::StrCat("q", address), address});
    EXPECT_THAT((std::vector{Await(first).status().code(), Await(second).status().code()}),
                UnorderedElementsAre(absl::StatusCode::kOk, absl::StatusCode::kAlreadyExists));
  }
}

TEST_F(LeaseDirectory, AClaimantWithdrawsWhatADeadAgentHasLeft) {
  Start(one, {"peer", 1});
  Start(two, {"deleted", 2});
  Start(two, {"finished", 3});
  Start(two, {"renamed", 4});
  two.directory->SetNodeAddresses({AddressNumber(5)});
  loop.Run(kMoment);
  two.directory.reset();
  cluster.DeletePod("a", "deleted");
  cluster.PutPod("a", "finished", "node2", json::object(), "Failed");
  cluster.DeletePod("a", "renamed");
  cluster.PutPod("a", "renamed", "node2", json::object());
  cluster.Delete("/api/v1/nodes/node2");
  cluster.Put(PathOf(6), {{"metadata", {{"name", PathOf(6).substr(PathOf(6).rfind('/') + 1)}}}});
  const absl::Time began = loop.Now();
  std::vector<Answer<Resident>> claims;
  for (uint32_t address = 2; address <= 6; ++address)
    claims.push_back(
        Launch(three, {.name = absl::StrCat(address), .address = address, .space = "b"}));
  loop.Run(kMoment);
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer"));
  EXPECT_FALSE(claims[0]->has_value());
  for (const auto& claim : claims) EXPECT_TRUE(Await(claim).ok());
  EXPECT_GE(loop.Now() - began, agent::kWithdrawnTime);
  EXPECT_THAT(Holders(), ElementsAre("a/peer", "b/2", "b/3", "b/4", "b/5", "b/6"));
}

TEST_F(LeaseDirectory, PeersWithdrawTheRecordsOfADeadNodesPodsOnceThoseHaveGone) {
  Start(one, {"peer", 1});
  for (const uint32_t address : {2U, 3U, 4U}) Start(two, {absl::StrCat(address), address});
  two.directory.reset();
  loop.Run(absl::Minutes(10));
  EXPECT_EQ(Holders().size(), 4);
  for (const char* name : {"2", "3", "4"}) cluster.DeletePod("a", name);
  loop.Run(absl::Seconds(70));
  EXPECT_THAT(Holders(), ElementsAre("a/peer"));
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer"));
}

TEST_F(LeaseDirectory, WithdrawsAPodThatHasGoneButNotOneThatIsTerminating) {
  Start(one, {"peer", 1});
  Start(two, {"p", 2});
  cluster.PutPod("a", "p", "node2", {{"labels", {{kJobUid, "j"}}}, {"deletionTimestamp", "now"}});
  loop.Run(absl::Minutes(5));
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer", "p"));
  cluster.DeletePod("a", "p");
  loop.Run(kMoment);
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer"));
  EXPECT_THAT(Await(Announce(two, {"p", 3})).status().ToString(), HasSubstr("has no address"));
}

TEST_F(LeaseDirectory, MakesALeaseAgainThatWasDeletedWithItsNode) {
  Start(one, {"p", 1});
  const json owner = cluster.Leases().at(0)["metadata"]["ownerReferences"].at(0);
  EXPECT_EQ(owner["name"], "node1");
  cluster.Delete("/api/v1/nodes/node1");
  cluster.Delete(PathOf(1));
  loop.Run(absl::Seconds(5));
  EXPECT_THAT(Holders(), IsEmpty());
  cluster.PutNode("node1");
  loop.Run(absl::Seconds(10));
  ASSERT_THAT(Holders(), ElementsAre("a/p"));
  EXPECT_NE(cluster.Leases()[0]["metadata"]["ownerReferences"][0]["uid"], owner["uid"]);
}

TEST_F(LeaseDirectory, ResumesAWatchThatHasTimedOutWithoutAList) {
  Start(one, {"peer", 1});
  const Traffic before = one.api.traffic;
  loop.Run(absl::Seconds(2));
  cluster.holds_events = true;
  Start(two, {"p", 2});
  cluster.holds_events = false;
  cluster.EndWatches(false);
  for (int step = 0; step < 3600; ++step, loop.Run(absl::Seconds(1)))
    ASSERT_TRUE(one.directory->IsCurrent());
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer", "p"));
  EXPECT_EQ(one.api.traffic.lists, before.lists);
  EXPECT_GE(one.api.traffic.watches, before.watches * 7);
}

TEST_F(LeaseDirectory, IsNotCurrentWhileAWatchFailsToBeginAndThenTriesAnother) {
  Start(one, {"peer", 1});
  loop.Run(absl::Seconds(2));
  cluster.EndWatches(false);
  one.api.watch_lag = absl::Hours(1);
  loop.Run(agent::kLongestSilence + kMoment);
  EXPECT_FALSE(one.directory->IsCurrent());
  one.api.watch_lag = {};
  loop.Run(absl::Seconds(30));
  EXPECT_TRUE(one.directory->IsCurrent());
}

TEST_F(LeaseDirectory, CountsWhatVanishedBeforeA410AsWithdrawn) {
  cluster.longest_page = 1;
  Start(one, {"peer", 1});
  for (const uint32_t address : {2U, 3U, 4U}) Start(two, {absl::StrCat(address), address});
  cluster.holds_events = true;
  two.directory->Forget("2");
  two.directory->Forget("3");
  Start(three, {"successor", 3});
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer", "2", "3", "4"));
  cluster.holds_events = false;
  cluster.EndWatches(true);
  loop.Run(kMoment);
  EXPECT_FALSE(one.directory->IsCurrent());
  loop.Run(absl::Seconds(1));
  EXPECT_TRUE(one.directory->IsCurrent());
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer", "successor", "4"));
  EXPECT_EQ(one.cuts.size(), 2);
}

TEST_F(LeaseDirectory, RecoversFromARestartOfTheApiServerAndCutsNothingMeanwhile) {
  Start(one, {"peer", 1});
  Start(two, {"stays", 2});
  Start(two, {"ends", 3});
  cluster.SetDown(true);
  two.directory->Forget("ends");
  EXPECT_TRUE(absl::IsUnavailable(Await(Launch(two, {"new", 4})).status()));
  EXPECT_THAT(Who(Seek(one, "peer", 2, false)), HasSubstr("UNAVAILABLE"));
  loop.Run(absl::Minutes(10));
  EXPECT_FALSE(one.directory->IsCurrent());
  EXPECT_THAT(one.cuts, IsEmpty());

  cluster.SetDown(false);
  loop.Run(absl::Seconds(8) + kMoment);
  EXPECT_TRUE(one.directory->IsCurrent());
  EXPECT_TRUE(Await(Announce(two, {"new", 4})).ok());
  loop.Run(kMoment);
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer", "stays", "new"));
  for (const auto& [address, when] : one.cuts) EXPECT_EQ(address, AddressNumber(3));
}

TEST_F(LeaseDirectory, ARestartedAgentKeepsWhatLivesAndWithdrawsTheRest) {
  Start(one, {"peer", 1});
  Start(two, {"lives", 2});
  Start(two, {"slow", 3});
  Start(two, {"ended", 4});
  two.directory->SetNodeAddresses({AddressNumber(8), AddressNumber(9)});
  loop.Run(kMoment);
  two.Restart(true);
  loop.Run(absl::Minutes(1));
  EXPECT_EQ(Holders().size(), 6);
  const int64_t writes = two.api.traffic.writes;
  ASSERT_TRUE(Await(Announce(two, {"lives", 2})).ok());
  EXPECT_EQ(two.api.traffic.writes, writes);
  two.directory->SetNodeAddresses({AddressNumber(9)});
  two.directory->ForgetAllBut({"lives", "slow"});
  loop.Run(absl::Minutes(1));
  EXPECT_THAT(Holders(), ElementsAre("a/peer", "a/lives", "a/slow", "node2"));
  EXPECT_THAT(two.PeersOf("lives"), ElementsAre("peer", "lives", "slow"));
  EXPECT_EQ(one.cuts.size(), 1);
  two.directory->Forget("slow");
  loop.Run(kMoment);
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer", "lives"));
}

TEST_F(LeaseDirectory, FindsANewPodThatItsWatchHasYetToShow) {
  Start(one, {"peer", 1});
  one.api.watch_lag = absl::Seconds(2);
  Start(two, {"new", 2});
  EXPECT_THAT(one.PeersOf("peer"), ElementsAre("peer"));
  EXPECT_EQ(Who(Seek(one, "peer", 2)), "new");
  const int64_t requests = one.api.traffic.Requests();
  EXPECT_EQ(Who(Seek(one, "peer", 2, false)), "new");
  EXPECT_EQ(one.api.traffic.Requests(), requests);
}

TEST_F(LeaseDirectory, GivesOutNoPodWhoseWithdrawalHasOvertakenTheRead) {
  Start(one, {"peer", 1});
  Start(two, {"brief", 2});
  one.api.answer_lag = absl::Seconds(1);
  const auto search = Seek(one, "peer", 2);
  loop.Run(kMoment);
  two.directory->Forget("brief");
  EXPECT_EQ(Who(search), "");
}

TEST_F(LeaseDirectory, MissesShareAReadButNoneThatIsOlderThanThey) {
  Start(one, {"peer", 1});
  const int64_t reads = one.api.traffic.reads;
  one.api.answer_lag = absl::Seconds(1);
  std::vector<Answer<agent::Directory::Location>> early(50);
  for (auto& search : early) search = Seek(one, "peer", 2);
  loop.Run(kMoment);
  Start(two, {"new", 2});
  EXPECT_EQ(Who(Seek(one, "peer", 2)), "new");
  for (const auto& search : early) EXPECT_EQ(Who(search), "");
  EXPECT_EQ(one.api.traffic.reads - reads, 2);
}

TEST_F(LeaseDirectory, APodThatScansDelaysOnlyItself) {
  Start(one, {"scanner", 1});
  Start(one, {"honest", 2});
  Start(two, {"far", 3});
  const int64_t reads = one.api.traffic.reads;
  std::vector<Answer<agent::Directory::Location>> scan;
  for (uint32_t address = 1000; address < 1500; ++address)
    scan.push_back(Seek(one, "scanner", address));
  const auto last = Seek(one, "scanner", 3);
  const absl::Time began = loop.Now();
  EXPECT_EQ(Who(Seek(one, "honest", 3)), "far");
  EXPECT_LT(loop.Now() - began, kMoment);
  loop.Run(absl::Seconds(1));
  EXPECT_LE(one.api.traffic.reads - reads, 1 + agent::kReadsAtOnce + agent::kReadsEachSecond);
  EXPECT_EQ(Who(last), "far");

  for (int count = 0; count < agent::kMostWaitingReads + 10; ++count) Seek(one, "scanner", 1000);
  EXPECT_THAT(Who(Seek(one, "scanner", 3)), HasSubstr("connect to fewer at a time"));
}

TEST_F(LeaseDirectory, NamesTheAgentsOfASharedAddress) {
  Start(one, {"host", 0});
  two.directory->SetNodeAddresses({AddressNumber(8), AddressNumber(9)});
  three.directory->SetNodeAddresses({AddressNumber(9)});
  loop.Run(kMoment);
  EXPECT_EQ(Who(Seek(one, "host", 9, false)), "node2:9478 node3:9478 ");
  two.directory->SetNodeAddresses({});
  loop.Run(kMoment);
  EXPECT_EQ(Who(Seek(one, "host", 9, false)), "node2:9478 node3:9478 ");
  EXPECT_EQ(Who(Seek(one, "host", 9)), "node3:9478 ");
  EXPECT_EQ(Who(Seek(one, "host", 8)), "");

  // As when a virtual function moves into a pod.
  three.directory->SetNodeAddresses({});
  const absl::Time began = loop.Now();
  Start(three, {"pod", 9});
  EXPECT_LT(loop.Now() - began, 2 * kMoment);
  EXPECT_EQ(Who(Seek(one, "host", 9, false)), "pod");
}

TEST_F(LeaseDirectory, TellsLidsAndSubnetsApart) {
  const control::Address first = {{0xfe, 0x80}, 7};
  const control::Address second = {{0xfe, 0x81}, 7};
  two.directory->SetNodeAddresses({first, {first.gid, 65535}, {first.gid, 0}});
  three.directory->SetNodeAddresses({second});
  loop.Run(kMoment);
  std::vector<control::Address> read;
  for (const json& lease : cluster.Leases())
    read.push_back(agent::Record::Of(lease).value().address);
  EXPECT_THAT(read, UnorderedElementsAre(first, second, control::Address{first.gid, 65535},
                                         control::Address{first.gid, 0}));
  EXPECT_EQ(cluster.Leases()[2]["metadata"]["name"],
            "rdmashim-v1-fe800000000000000000000000000000-7");
}

TEST_F(LeaseDirectory, ListsTheNodesAddressesOnceItNeedsMany) {
  std::vector<control::Address> addresses;
  for (uint32_t address = 1; address <= 600; ++address) addresses.push_back(AddressNumber(address));
  two.directory->SetNodeAddresses(addresses);
  Start(one, {"host", 0});
  const int64_t requests = one.api.traffic.Requests();
  for (uint32_t address = 1; address <= 600; ++address)
    ASSERT_EQ(Who(Seek(one, "host", address, false)), "node2:9478 ");
  EXPECT_LT(one.api.traffic.Requests() - requests, 140);
}

TEST_F(LeaseDirectory, RefusesPastItsLimits) {
  const std::string value(agent::kMostLabelBytes - 1, 'v');
  Start(one, {"fits", 1, {{"k", value}}});
  EXPECT_THAT(Await(Launch(one, {"large", 2, {{"kk", value}}})).status().ToString(),
              HasSubstr("over 16384 bytes of labels"));
  PodSpec wide = {"wide", 3};
  for (size_t count = 0; count < agent::kMostFollowedSets; ++count)
    wide.entries.push_back(absl::StrCat("pods:n", count, "/"));
  EXPECT_THAT(Await(Launch(one, wide)).status().ToString(), HasSubstr("name fewer"));
  EXPECT_THAT(Holders(), ElementsAre("a/fits"));
}

TEST_F(LeaseDirectory, AnswersAPodThatEndsWhileItWaitsAndLeavesNothing) {
  for (int milliseconds = 0; milliseconds < 10; ++milliseconds) {
    const auto admitted = Launch(one, {"brief", 1});
    loop.Run(absl::Milliseconds(milliseconds));
    one.directory->Forget("brief");
    loop.Run(absl::Seconds(10));
    EXPECT_TRUE(admitted->has_value());
    EXPECT_THAT(Holders(), IsEmpty()) << milliseconds;
  }
}

}  // namespace
}  // namespace rdmashim::test
