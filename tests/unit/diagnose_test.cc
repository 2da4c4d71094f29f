// The findings, from snapshots that are made up. tests/guest/why_test.cc has the real driver.
#include "diagnose/diagnose.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "control/messages.h"
#include "diagnose/records.h"

namespace rdmashim::diagnose {
namespace {

using control::Ending;
using control::ProcessState;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int64_t kNowMs = 1'800'000'000'000;

// An idle job whose ranks fill its nodes in order, each node with one port.
class MadeUpJob {
 public:
  MadeUpJob(uint32_t nodes, uint32_t ranks_on_each) : ranks_on_each_(ranks_on_each) {
    for (uint32_t node = 0; node < nodes; ++node) {
      Snapshot snapshot = {.host = absl::StrCat("node", node),
                           .taken_ms = kNowMs,
                           .ports = {{"rxe0", 1, {0, 0, 0, 0, 0, 0}, {AddressOf(node)}}},
                           .nics_since_ms = kNowMs - 60'000,
                           .has_used_rdma = true};
      for (uint32_t i = 0; i < ranks_on_each; ++i) {
        const uint32_t rank = node * ranks_on_each + i;
        snapshot.processes.push_back({static_cast<pid_t>(9000 + rank), "train", rank,
                                      ProcessState::kSleeping, 0, kNowMs - 50'000});
      }
      witnesses.push_back({snapshot.host, "ab", std::move(snapshot)});
    }
  }

  void Connect(uint32_t one, uint32_t other) {
    const auto number = [&](uint32_t rank) { return static_cast<uint32_t>(Of(rank).ends.size()); };
    const uint32_t ours = number(one);
    const uint32_t theirs = number(other) + (&Of(one) == &Of(other) ? 1 : 0);
    AddEnd(one, other, ours, theirs);
    AddEnd(other, one, theirs, ours);
  }
  void ConnectAll() {
    for (uint32_t one = 0; one < witnesses.size() * ranks_on_each_; ++one) {
      for (uint32_t other = 0; other < one; ++other) Connect(one, other);
    }
  }

  // What has been changed so far shows in both snapshots.
  void TakeFirstSnapshots() {
    for (Witness& one : witnesses) one.before = one.now;
  }

  Snapshot& Of(uint32_t rank) { return witnesses[rank / ranks_on_each_].now; }
  Snapshot::Process& ProcessOf(uint32_t rank) { return Of(rank).processes[rank % ranks_on_each_]; }
  control::Counters& CountersOf(uint32_t rank) { return Of(rank).ports[0].counters; }
  Snapshot::End& EndOf(uint32_t rank, uint32_t peer) {
    return Of(rank).ends[ends_.at({rank, peer})];
  }
  Snapshot::Qp& Qp(uint32_t rank, uint32_t peer) { return EndOf(rank, peer).qp; }
  Snapshot::Path& PathOf(uint32_t rank, uint32_t peer) {
    return Of(rank).paths[*EndOf(rank, peer).path];
  }

  void Exit(uint32_t rank, int64_t ms_ago) {
    ProcessOf(rank).state = ProcessState::kExited;
    ProcessOf(rank).exited_ms = kNowMs - ms_ago;
    for (Snapshot::End& end : Of(rank).ends) {
      if (end.process != rank % ranks_on_each_) continue;
      end.qp.ending = Ending::kClosed;
      end.qp.ended_ms = kNowMs - ms_ago;
    }
  }

  std::vector<Witness> witnesses;

 private:
  static std::string AddressOf(uint32_t node) {
    return absl::StrCat("10.0.", node / 256, ".", node % 256);
  }

  void AddEnd(uint32_t rank, uint32_t peer, uint32_t number, uint32_t peer_number) {
    Snapshot& snapshot = Of(rank);
    const auto [path, is_new] =
        paths_.try_emplace({rank / ranks_on_each_, peer / ranks_on_each_}, snapshot.paths.size());
    if (is_new)
      snapshot.paths.push_back(
          {1, AddressOf(rank / ranks_on_each_), AddressOf(peer / ranks_on_each_), false, 1500});
    if (witnesses.size() < 100) ends_[{rank, peer}] = snapshot.ends.size();
    // The numbers have come round once.
    snapshot.ends.push_back({rank % ranks_on_each_,
                             0,
                             path->second,
                             {100 + number, 100 + peer_number, true, false, 1024, 0xfffff0,
                              0xfffff0, 0x123456, 0x123456, kNowMs - 40'000}});
  }

  const uint32_t ranks_on_each_;
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> paths_;
  std::map<std::pair<uint32_t, uint32_t>, size_t> ends_;
};

// "cause node rank" for each.
std::vector<std::string> Blames(const std::vector<Witness>& witnesses) {
  std::vector<std::string> lines;
  for (const Finding& one : Diagnose(witnesses).findings) {
    lines.push_back(absl::StrCat(control::NameOf(one.fault.cause), " ", one.node, " ",
                                 one.process ? absl::StrCat(one.process->rank.value()) : "-"));
  }
  return lines;
}

// Four ranks, each on a node of its own, and all connected.
class Findings : public testing::Test, protected MadeUpJob {
 protected:
  Findings() : MadeUpJob(4, 1) { ConnectAll(); }

  std::vector<std::string> Found() {
    if (!witnesses[0].before) TakeFirstSnapshots();
    return Blames(witnesses);
  }
  void LoseData(uint32_t from, uint32_t to) { *Qp(from, to).sent += 7; }
  void GiveUp(uint32_t from, uint32_t to) {
    Qp(from, to).has_failed = true;
    CountersOf(from).retries_exceeded = 1;
  }
};

TEST_F(Findings, AnIdleJobHasNoneAndIsNotTheNetworks) {
  TakeFirstSnapshots();
  for (const uint32_t rank : {0, 1, 3}) ProcessOf(rank).cpu_ms += 1000;
  EXPECT_THAT(Found(), IsEmpty());
  EXPECT_THAT(Diagnose(witnesses).notes,
              ElementsAre("Nothing is in flight, so this is not the network.",
                          "Ranks 0, 1 and 3 are using the CPU.", "Rank 2 is asleep."));
}

TEST_F(Findings, AStoppedRankIsNamedAndTheOthersAreFolded) {
  ProcessOf(2).state = ProcessState::kStopped;
  EXPECT_THAT(Found(), ElementsAre("process_stopped node2 2"));
  const Diagnosis diagnosis = Diagnose(witnesses);
  EXPECT_EQ(diagnosis.findings[0].fault.evidence, "rank 2 (node2, pid 9002) is stopped");
  EXPECT_THAT(diagnosis.notes, ElementsAre("Nothing is in flight, so this is not the network.",
                                           "Ranks 0, 1 and 3 are waiting."));
  for (const uint32_t rank : {0, 1, 3}) ProcessOf(rank).state = ProcessState::kStopped;
  EXPECT_THAT(Found(), ElementsAre("process_stopped node0 -"));
}

TEST_F(Findings, PacketsAreLostOnlyIfTheyWereSentBeforeTheFirstLookAndNoneHasArrivedSince) {
  TakeFirstSnapshots();
  LoseData(0, 1);
  EXPECT_THAT(Found(), IsEmpty());
  TakeFirstSnapshots();
  EXPECT_THAT(Found(), ElementsAre("packet_loss node1 1"));
  *Qp(1, 0).received += 1;
  EXPECT_THAT(Found(), IsEmpty());
}

TEST_F(Findings, APeerThatPostsNoReceiveIsNotTheNetwork) {
  LoseData(0, 1);
  TakeFirstSnapshots();
  CountersOf(1).not_ready = 3;
  EXPECT_THAT(Found(), ElementsAre("peer_not_ready node1 1"));
  ProcessOf(1).state = ProcessState::kStopped;
  EXPECT_THAT(Found(), ElementsAre("process_stopped node1 1"));
}

TEST_F(Findings, WithoutTheCounterThatTellsThoseApartTheCauseIsNotKnown) {
  LoseData(0, 1);
  CountersOf(1).not_ready.reset();
  EXPECT_THAT(Found(), IsEmpty());
  EXPECT_THAT(Diagnose(witnesses).notes, Contains(HasSubstr("the cause is not known")));
  EXPECT_THAT(Diagnose(witnesses).notes, testing::Not(Contains(HasSubstr("not the network"))));
}

TEST_F(Findings, OneBadLinkAmongSeveralIsThePortThatTheLossesHaveInCommon) {
  for (const uint32_t peer : {0, 1, 3}) LoseData(2, peer);
  EXPECT_THAT(Found(), ElementsAre("packet_loss node2 2"));
  EXPECT_EQ(Diagnose(witnesses).findings[0].connections, 3U);
}

TEST_F(Findings, LostAcknowledgementsPointTheOtherWay) {
  GiveUp(0, 1);
  EXPECT_THAT(Found(), IsEmpty());
  CountersOf(1).duplicates = 7;
  EXPECT_THAT(Found(), ElementsAre("packet_loss node0 0"));
  EXPECT_THAT(Diagnose(witnesses).findings[0].fault.evidence,
              HasSubstr("from rxe0 on node1 (10.0.0.1) to rxe0 on node0"));
}

TEST_F(Findings, AQpThatItsProgramHasBrokenIsNotTheNetworks) {
  Qp(0, 1).has_failed = Qp(1, 0).has_failed = true;
  LoseData(0, 1);
  EXPECT_THAT(Found(), IsEmpty());
  EXPECT_THAT(Diagnose(witnesses).notes, Contains(HasSubstr("like 1 more, has failed")));
}

TEST_F(Findings, GapsInAFlowThatMovesAreLoss) {
  TakeFirstSnapshots();
  *Qp(0, 1).sent += 500;
  *Qp(1, 0).received += 500;
  EXPECT_THAT(Found(), IsEmpty());
  CountersOf(1).out_of_sequence = 20;
  EXPECT_THAT(Found(), ElementsAre("packet_loss node1 1"));
}

TEST_F(Findings, TheRankWhoseSettingsDifferFromSeveralPeersIsAtFault) {
  for (const uint32_t peer : {0, 1, 2}) {
    Qp(3, peer).mtu = 4096;
    if (peer != 1) Qp(1, peer).first_sent = 5;
  }
  EXPECT_THAT(Found(), ElementsAre("mtu_mismatch node3 3", "psn_mismatch node1 1"));
}

TEST_F(Findings, AQpThatIsAimedAstrayIsBlamedAndItsPartnerIsNot) {
  for (const uint32_t number : {777U, Qp(1, 2).number}) {
    Qp(0, 1).peer_qp = number;
    EXPECT_THAT(Found(), ElementsAre("wrong_peer_qp node0 0")) << number;
  }
}

TEST_F(Findings, APeerOutsideTheJobIsNotGuessedAt) {
  Exit(3, 0);
  witnesses.pop_back();
  EXPECT_THAT(Found(), IsEmpty());
  EXPECT_THAT(Diagnose(witnesses).notes, Contains(HasSubstr("3 lead outside the sandboxes")));
}

TEST_F(Findings, AnEndThatSendsFromAnotherAddressCannotBeReached) {
  PathOf(1, 0).source = "fe80::1";
  EXPECT_THAT(Found(), ElementsAre("unreachable_gid node1 1"));
  EXPECT_THAT(Diagnose(witnesses).findings[0].fault.remedy, HasSubstr("rdma.set.gid"));
}

TEST(Refusal, OfAPathsValueNamesTheKeyThatWouldSetIt) {
  const auto remedy = [](const char* rule) {
    return RefusalIn({{"verdict", "refused"}, {"rule", rule}})->fault.remedy;
  };
  EXPECT_THAT(remedy("rdma.sources"), HasSubstr("rdma.set.gid"));
  EXPECT_THAT(remedy("rdma.traffic_classes"), HasSubstr("rdma.set.traffic_class"));
  EXPECT_THAT(remedy("rdma.service_levels"), HasSubstr("rdma.set.service_level"));
  EXPECT_THAT(remedy("rdma.peers"), testing::Not(HasSubstr("rdma.set")));
}

TEST_F(Findings, ALostRouteCountsOnlyWithTroubleAndALinkThatIsDownAlways) {
  PathOf(1, 0).fault = {Cause::kNoRoute, "there is no route", "add one"};
  EXPECT_THAT(Found(), IsEmpty());
  GiveUp(0, 1);
  EXPECT_THAT(Found(), ElementsAre("no_route node1 1"));
  PathOf(3, 2).fault = {Cause::kLinkDown, "it is down", "raise it"};
  EXPECT_THAT(Found(), ElementsAre("link_down node3 3", "no_route node1 1"));
}

TEST_F(Findings, TheEndThatWentFirstIsNamedThoughItsClockIsAhead) {
  Exit(2, -9000);
  witnesses[2].skew_ms = 15'000;
  Exit(0, 3000);
  GiveUp(0, 2);
  LoseData(0, 2);
  EXPECT_THAT(Found(), ElementsAre("peer_gone node2 2"));
  witnesses[2].skew_ms = 10'000;
  EXPECT_THAT(Found(), ElementsAre("packet_loss node2 2"));
}

TEST_F(Findings, APeerThatEndsByTheSameSignalHasNotMadeAQpFail) {
  Qp(0, 1).has_failed = true;
  for (const uint32_t rank : {0, 1, 2, 3}) Exit(rank, 1000 + 20 * rank);
  EXPECT_THAT(Found(), IsEmpty());
  EXPECT_THAT(Diagnose(witnesses).notes, Contains(HasSubstr("the cause is not known")));
}

TEST_F(Findings, RanksThatEndTogetherHaveNoFault) {
  for (const uint32_t rank : {0, 1, 2, 3}) Exit(rank, 1000 + rank);
  EXPECT_THAT(Found(), IsEmpty());
  for (const uint32_t rank : {1, 2, 3}) ProcessOf(rank).wait_status = 0;
  EXPECT_THAT(Found(), ElementsAre("peer_gone node0 0"));
  ProcessOf(0).wait_status = SIGTERM;
  EXPECT_THAT(Found(), IsEmpty());
  ProcessOf(3).wait_status = SIGKILL;
  EXPECT_THAT(Found(), ElementsAre("peer_gone node3 3"));
}

TEST_F(Findings, AFailedCommandComesBeforeWhatItHasBroughtAbout) {
  EndOf(1, 0).path.reset();
  Of(1).failures.push_back(
      {ProcessOf(1), "rxe0", kNowMs, {Cause::kNoSuchGid, "it is empty", "choose 1"}});
  Of(2).failures.push_back(
      {ProcessOf(2), "rxe0", kNowMs - 1, {Cause::kUnreachableGid, "it is zero", "ask", true}});
  EXPECT_THAT(Found(), ElementsAre("no_such_gid node1 1"));
  Of(1).failures.clear();
  Of(2).failures.clear();
  EXPECT_THAT(Found(), ElementsAre("peer_not_ready node1 1"));
}

TEST_F(Findings, AGidThatFailsAnothersConnectIsPutDownToWhoeverHasGivenItOut) {
  EndOf(1, 0).path.reset();
  EndOf(0, 1).path.reset();
  Of(0).failures.push_back({ProcessOf(0),
                            "rxe0",
                            kNowMs,
                            {Cause::kNoSuchGid, "it is zero", "ask", true, Qp(1, 0).number}});
  EXPECT_THAT(Found(), ElementsAre("no_such_gid node1 1"));
  // A second QP of that number leaves it open.
  EndOf(2, 0).path.reset();
  ASSERT_EQ(Qp(2, 0).number, Qp(1, 0).number);
  EXPECT_EQ(Found().at(0), "no_such_gid node0 0");
}

TEST_F(Findings, WhileDataMovesAFailedCommandCountsOnlyIfItsRankHasDied) {
  Of(3).failures.push_back(
      {ProcessOf(3), "rxe0", kNowMs, {Cause::kMemlock, "no memory", "raise it"}});
  TakeFirstSnapshots();
  *Qp(0, 1).sent += 500;
  *Qp(1, 0).received += 500;
  EXPECT_THAT(Found(), IsEmpty());
  Exit(3, 0);
  EXPECT_THAT(Found(), ElementsAre("memlock node3 3"));
}

TEST_F(Findings, AnEarlierStepOfTheJobIsLeftOut) {
  Exit(2, 20'000);
  EXPECT_THAT(Found(), ElementsAre("peer_gone node2 2"));
  for (const uint32_t rank : {0, 1, 3}) ProcessOf(rank).began_ms = kNowMs - 10'000;
  EXPECT_THAT(Found(), IsEmpty());
}

TEST_F(Findings, AJobThatIsSilentlySlowIsToldWithWhatWasRefused) {
  for (Witness& one : witnesses) {
    one.now.has_opened_gpu = true;
    one.now.has_registered_gpu_memory = false;
  }
  EXPECT_THAT(Found(), ElementsAre("gpudirect_unused node0 -"));
  Of(3).has_registered_gpu_memory.reset();
  EXPECT_THAT(Found(), IsEmpty());
  for (Witness& one : witnesses) {
    one.now.ends.clear();
    one.now.has_used_rdma = false;
  }
  Of(1).failures.push_back(
      {ProcessOf(1), "rxe0", kNowMs, {Cause::kRefused, "ud is off", "allow it"}});
  EXPECT_THAT(Found(), ElementsAre("refused node1 1", "rdma_unused node0 -"));
  EXPECT_THAT(Diagnose(witnesses).findings[1].fault.evidence, HasSubstr("ud is off"));
  witnesses.erase(witnesses.begin() + 1, witnesses.end());
  EXPECT_THAT(Found(), IsEmpty());
}

TEST_F(Findings, JobsOfOneNodeEachAreNotSlowWithoutRdma) {
  for (Witness& one : witnesses) {
    one.now.ends.clear();
    one.now.has_used_rdma = false;
    one.job = one.node;
  }
  EXPECT_THAT(Found(), IsEmpty());
  witnesses[3].job = witnesses[2].job;
  EXPECT_THAT(Found(), ElementsAre("rdma_unused node2 -"));
}

TEST_F(Findings, BeforeEitherEndHasConnectedTheOneThatDoesNotWaitForItsPeerIsNamed) {
  for (const auto& [rank, peer] : {std::pair(0, 1), {1, 0}}) EndOf(rank, peer).path.reset();
  Qp(1, 0).is_held_up = true;
  EXPECT_THAT(Found(), IsEmpty());
  Qp(0, 1).is_held_up = false;
  EXPECT_THAT(Found(), ElementsAre("peer_not_ready node1 1"));
  Qp(1, 0).is_held_up = false;
  EXPECT_THAT(Found(), IsEmpty());
}

TEST_F(Findings, AProcesssOwnCountersOutweighThoseOfItsPort) {
  LoseData(0, 1);
  Of(1).counts.push_back({0, 0, {.not_ready = 5}});
  TakeFirstSnapshots();
  CountersOf(1).not_ready = 3;
  EXPECT_THAT(Found(), ElementsAre("packet_loss node1 1"));
  Of(1).counts.clear();
  EXPECT_THAT(Found(), ElementsAre("peer_not_ready node1 1"));
}

TEST_F(Findings, ACutThatAPeersEndHasBroughtAboutIsPutDownToThatPeer) {
  Qp(0, 1).ending = Ending::kCut;
  EXPECT_THAT(Found(), ElementsAre("cut node0 0"));
  Exit(1, 3000);
  EXPECT_THAT(Found(), ElementsAre("peer_gone node1 1"));
}

TEST_F(Findings, ASandboxThatHasEndedCountsUnlessItWasOfAnEarlierRun) {
  Of(3).recalled_ms = kNowMs;
  Of(3).taken_ms = kNowMs - 59'000;
  DropEarlierRuns(witnesses);
  ASSERT_EQ(witnesses.size(), 4);
  Of(3).taken_ms = kNowMs - 61'000;
  DropEarlierRuns(witnesses);
  EXPECT_EQ(witnesses.size(), 3);
}

TEST_F(Findings, AnAbridgedSnapshotKeepsTheQpThatHasFailed) {
  for (const uint32_t rank : {0, 1, 2, 3}) Exit(rank, 1000);
  GiveUp(0, 3);
  LoseData(0, 3);
  Of(0) = Abridged(Of(0), 1);
  ASSERT_TRUE(Of(0).IsWellFormed());
  EXPECT_EQ(Of(0).paths.size(), 1);
  EXPECT_THAT(Found(), ElementsAre("packet_loss node3 3"));
}

TEST_F(Findings, RecordsGiveWhatTheSnapshotsGive) {
  for (Snapshot::End& end : Of(3).ends) end.qp.ending = Ending::kDestroyed;
  EXPECT_THAT(EndingRecordsOf(Of(3)), IsEmpty());
  for (const uint32_t rank : {0, 1, 2}) Exit(rank, 3000 - 1000 * rank);
  GiveUp(0, 1);
  LoseData(0, 1);
  RecordedWitnesses recorded;
  for (const Witness& one : witnesses) {
    for (auto [process, record] : EndingRecordsOf(one.now)) {
      record.update({{"event", kEndingEvent}, {"host", one.node}});
      ASSERT_TRUE(recorded.Add(Json::parse(Dump(record))));
    }
  }
  EXPECT_THAT(Blames(witnesses), ElementsAre("packet_loss node1 1"));
  EXPECT_EQ(Blames(std::move(recorded).Take()), Blames(witnesses));
}

TEST(SharedPorts, PairsWithinOneDoNotDrawTheBlameForLostAcknowledgements) {
  MadeUpJob job(2, 2);
  job.ConnectAll();
  job.TakeFirstSnapshots();
  job.CountersOf(0).timeouts = job.CountersOf(2).timeouts = 5;
  job.CountersOf(2).duplicates = 5;
  EXPECT_THAT(Blames(job.witnesses), ElementsAre("packet_loss node0 -"));
}

// As version 1 has them. Do not change these lines.
TEST(EndingRecords, ThoseThatWereStoredAreRead) {
  const Json ending = Json::parse(R"({"event":"ending","host":"node1","sandbox":"ab",
    "process":{"pid":7,"program":"train","rank":3,"state":"exited","cpu_ms":0,"began_ms":1,"exited_ms":9,"wait_status":256},
    "port":{"device":"rxe0","number":1,"counters":{"timeouts":8,"retries_exceeded":1,"duplicates":0,"out_of_sequence":0,"not_ready":0,"link_downs":0}},
    "path":{"gid_index":1,"source":"10.0.0.1","peer":"10.0.0.2","is_roce_v1":false,"link_mtu":1500,
            "fault":{"cause":"link_down","evidence":"it is down","remedy":"raise it","may_be_peers":false}},
    "qps":[{"number":17,"peer_qp":18,"is_reliable":true,"has_failed":true,"mtu":1024,"first_sent":5,"first_received":6,"sent":9,"received":6,"began_ms":2,"ending":"closed","ended_ms":9}]})");
  RecordedWitnesses recorded;
  ASSERT_TRUE(recorded.Add(ending));
  for (const char* place :
       {"/qps/0/ending", "/qps", "/process", "/path/fault/cause", "/port/number"}) {
    Json damaged = ending;
    damaged[Json::json_pointer(place)] = "nonsense";
    EXPECT_FALSE(RecordedWitnesses().Add(damaged)) << place;
  }
  const std::vector<Witness> witnesses = std::move(recorded).Take();
  EXPECT_THAT(Blames(witnesses), ElementsAre("link_down node1 3"));
  const Json again = EndingRecordsOf(witnesses[0].now).at(0).second;
  for (const char* field : {"process", "port", "path", "qps"})
    EXPECT_EQ(again[field], ending[field]);
}

TEST(Snapshots, OneWithAnIndexOutOfRangeIsNotTaken) {
  MadeUpJob job(2, 1);
  job.ConnectAll();
  EXPECT_TRUE(control::Decode(control::Encode(job.Of(0))));
  job.EndOf(0, 1).port = 1;
  EXPECT_FALSE(control::Decode(control::Encode(job.Of(0))));
}

// From the brokers' bytes to the findings, with both rounds. Making the job up counts for memory.
TEST(LargeJob, OfAMillionQpsTakesTenSecondsAndAGibibyteAtMost) {
  constexpr uint32_t kRanks = 8192;
  std::vector<std::string> answers;
  {
    MadeUpJob job(kRanks / 8, 8);
    for (uint32_t rank = 0; rank < kRanks; ++rank) {
      for (uint32_t step = 1; step <= 64; ++step) job.Connect(rank, (rank + 8 * step) % kRanks);
    }
    job.ProcessOf(4711).state = ProcessState::kStopped;
    for (Snapshot::End& end : job.Of(800).ends) *end.qp.sent += 3;
    for (const Witness& one : job.witnesses) answers.push_back(control::Encode(one.now));
  }
  const absl::Time began = absl::Now();
  std::vector<Witness> witnesses;
  size_t qps = 0;
  for (const std::string& bytes : answers) {
    const auto read = [&] { return std::get<Snapshot>(control::Decode(bytes).value()); };
    witnesses.push_back({absl::StrCat("node", witnesses.size()), "ab", read(), read()});
    qps += witnesses.back().now.ends.size();
  }
  const Diagnosis diagnosis = Diagnose(witnesses);
  const absl::Duration taken = absl::Now() - began;
  rusage used{};
  getrusage(RUSAGE_SELF, &used);
  std::cout << qps << " QPs, " << answers[0].size() * answers.size() / qps
            << " bytes each: " << taken << ", " << used.ru_maxrss / 1024 << " MiB\n";
  EXPECT_GT(qps, 1'000'000U);
  ASSERT_EQ(diagnosis.findings.size(), 2U);
  EXPECT_EQ(diagnosis.findings[0].process.value().rank, 4711U);
  EXPECT_EQ(diagnosis.findings[1].node, "node100");
  EXPECT_THAT(diagnosis.notes, ElementsAre("Ranks 0 to 4710 and 4712 to 8191 are waiting."));
#ifndef __SANITIZE_ADDRESS__
  EXPECT_LT(taken, absl::Seconds(10));
  EXPECT_LT(used.ru_maxrss, 1 << 20);
#endif
}

}  // namespace
}  // namespace rdmashim::diagnose
