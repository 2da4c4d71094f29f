// Declarations in advance, between two components of one job that share an address.
#include <gmock/gmock.h>

#include "broker/peers/advances.h"
#include "tests/guest/named_owners.h"

namespace rdmashim::test {
namespace {

class Advance : public NamedOwners {
 protected:
  // After a run of kRun connects, the QPs below kReach have been declared.
  static constexpr size_t kRun = 8;
  static constexpr size_t kReach = 3 * kRun;

  void StartJobs(const std::string& peers = "'job'") {
    ends_ = {&Job(1, peers, {"--heterogeneous=1", "--index=0"}),
             &Job(2, peers, {"--heterogeneous=1", "--index=1"})};
    stranger_ = &Job(3, "'192.0.2.1'");
    // So each has heard of the other. A new context then begins a new run.
    ASSERT_EQ(Meet(*ends_[0], *ends_[1]) + Meet(*ends_[1], *ends_[0]), "ok okok ok");
    for (Tenant* end : ends_) end->Say("close");
  }

  static uint32_t Number(const std::string& qp) { return std::stoul(qp); }

  void MakePairs(size_t count) {
    while (count-- != 0) {
      for (const int end : {0, 1}) qps_[end].push_back(ends_[end]->Make());
    }
  }
  std::string ConnectEnd(int end, size_t pair) {
    return ends_[end]->Connect(qps_[end][pair], qps_[1 - end][pair]);
  }
  void ConnectPairs(size_t first, size_t last) {
    for (size_t pair = first; pair < last; ++pair)
      ASSERT_EQ(ConnectEnd(0, pair) + ConnectEnd(1, pair), "okok") << pair;
  }

  // Whether a job with a rule by address is kept from that QP.
  bool IsHeld(const std::string& qp) {
    const std::string own = stranger_->Make();
    const std::string result = stranger_->Connect(own, qp);
    stranger_->Say("destroy", own);
    EXPECT_THAT(result, testing::AnyOf("ok", "EACCES"));
    return result != "ok";
  }

  std::array<Tenant*, 2> ends_{};
  Tenant* stranger_ = nullptr;
  std::array<Words, 2> qps_;
};

TEST_F(Advance, SparesMostConnectsTheirQuestion) {
  constexpr size_t kPairs = 100;
  StartJobs();
  MakePairs(kPairs);
  const int before = Questions();
  ConnectPairs(0, kPairs);
  EXPECT_LE(Questions() - before, kPairs / 5);
  ends_[0]->Say("send", qps_[0].back(), "honest");
  EXPECT_EQ(ends_[1]->Heard(), qps_[1].back() + ":honest");
}

TEST_F(Advance, IsNotMadeUnderAnotherName) {
  StartJobs("['job', 'account']");
  MakePairs(kReach);
  const int before = Questions();
  ConnectPairs(0, kReach - 1);
  EXPECT_EQ(Questions() - before, kReach - 1);
  EXPECT_FALSE(IsHeld(qps_[0].back()));
}

TEST_F(Advance, HoldsAQpBeforeItConnectsAndReachesNoStranger) {
  StartJobs();
  MakePairs(kReach + 1);
  ConnectPairs(0, kRun);
  EXPECT_TRUE(IsHeld(qps_[0][kReach - 1]));
  EXPECT_FALSE(IsHeld(qps_[0][kReach]));
  EXPECT_EQ(ends_[0]->Connect(qps_[0][kRun], stranger_->Make()), "EACCES");
}

// The far QP has been declared in advance, which must not be enough for the near one.
TEST_F(Advance, LeavesOutAQpThatIsGuessedWhoseConnectThenEndsTheGuess) {
  StartJobs();
  MakePairs(kReach);
  const std::string guess = stranger_->Make();
  ASSERT_EQ(stranger_->Connect(guess, qps_[0][kRun]), "ok");
  ConnectPairs(0, kRun);
  ASSERT_TRUE(IsHeld(qps_[1][kRun]));
  EXPECT_EQ(stranger_->Say("state", guess), "ready");
  ASSERT_EQ(ConnectEnd(0, kRun), "ok");
  EXPECT_EQ(stranger_->Say("state", guess), "not-ready");
}

TEST_F(Advance, IsWithdrawnForAQpThatGoesOrConnectsElsewhereAndNotForOneThatCanReceive) {
  StartJobs("['job', '192.0.2.9']");
  MakePairs(kReach);
  ConnectPairs(0, kRun);
  const std::string& receiving = qps_[0][kRun];
  const std::string& destroyed = qps_[0][kRun + 1];
  const std::string& elsewhere = qps_[0][kRun + 2];
  ASSERT_TRUE(IsHeld(destroyed) && IsHeld(elsewhere));
  const HostChange neighbour(
      "ip neighbour replace 192.0.2.9 lladdr 2:0:0:0:0:9 dev $(cat "
      "/sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/0)",
      "ip neighbour flush to 192.0.2.9 nud permanent");
  const int before = Questions();
  ASSERT_EQ(ConnectEnd(0, kRun), "ok");
  ASSERT_EQ(Questions(), before);
  ASSERT_EQ(ends_[0]->Say("destroy", destroyed), "ok");
  ASSERT_EQ(ends_[0]->Connect(elsewhere, "17", "192.0.2.9"), "ok");
  EXPECT_TRUE(Eventually([&] { return !IsHeld(destroyed) && !IsHeld(elsewhere); }));
  EXPECT_TRUE(IsHeld(receiving));
  EXPECT_TRUE(IsHeld(qps_[0].back()));
  ends_[0]->Say("close");
  EXPECT_TRUE(Eventually([&] { return !IsHeld(qps_[0].back()); }));
}

TEST_F(Advance, IsWithdrawnAfterARefusedConnectAndWhenItsSandboxEnds) {
  StartJobs();
  MakePairs(kReach);
  ConnectPairs(0, kRun);
  const std::string& refused = qps_[0][kRun];
  ASSERT_EQ(ends_[0]->Connect(refused, "900000"), "EACCES");
  ASSERT_TRUE(IsHeld(refused));
  ends_[0]->Say("destroy", refused);
  EXPECT_TRUE(Eventually([&] { return !IsHeld(refused); }));

  // No broker withdraws this one.
  Declare(SandboxOf("job:1+0"), {{Number(qps_[1].back()), 900'000, false, 0, {1, {900'001}}}});
  ASSERT_TRUE(IsHeld("900001"));
  ends_[0]->Say("close");
  Hooks({"epilog", "--job=1"});
  EXPECT_TRUE(Eventually([&] { return !IsHeld("900001"); }));
}

TEST_F(Advance, OutlastsAFarQpThatComesAndGoes) {
  StartJobs();
  MakePairs(kReach);
  ConnectPairs(0, kRun);
  const std::string& own = qps_[0][kRun];
  ASSERT_EQ(ends_[1]->Connect(qps_[1].back(), own), "ok");
  ends_[1]->Say("destroy", qps_[1].back());
  EXPECT_TRUE(IsHeld(own));
  ends_[0]->Say("destroy", own);
  EXPECT_TRUE(Eventually([&] { return !IsHeld(own); }));
}

TEST_F(Advance, ThatHasBeenWithdrawnGoesWithTheFarQpThatRestsOnIt) {
  StartJobs();
  MakePairs(kReach);
  ConnectPairs(0, kRun);
  const std::string& own = qps_[0][kRun];
  ASSERT_EQ(ends_[1]->Connect(qps_[1].back(), own), "ok");
  for (const std::string& qp : {own, qps_[0].back()}) ends_[0]->Say("destroy", qp);
  ASSERT_TRUE(Eventually([&] { return !IsHeld(qps_[0].back()); }));
  EXPECT_TRUE(IsHeld(own));
  ends_[1]->Say("destroy", qps_[1].back());
  EXPECT_TRUE(Eventually([&] { return !IsHeld(own); }));
}

TEST_F(Advance, DoesNotRestOnTheHoldOfAFarQpThatMayGo) {
  StartJobs();
  MakePairs(kReach);
  const std::string& own = qps_[0][kRun];
  ASSERT_EQ(ends_[1]->Connect(qps_[1].back(), own), "ok");
  ConnectPairs(0, kRun);
  ASSERT_TRUE(IsHeld(qps_[1][kRun]));
  ends_[1]->Say("destroy", qps_[1].back());
  const std::string guess = stranger_->Make();
  ASSERT_EQ(stranger_->Connect(guess, own), "ok");
  ASSERT_EQ(ConnectEnd(0, kRun), "ok");
  EXPECT_EQ(stranger_->Say("state", guess), "not-ready");
}

TEST_F(Advance, SparesNoConnectToAnotherSandboxOfTheJob) {
  StartJobs();
  Tenant& third = Job(4, "'job'", {"--heterogeneous=1", "--index=2"});
  ASSERT_EQ(Meet(third, *ends_[0]), "ok ok");
  third.Say("close");
  MakePairs(kReach);
  ConnectPairs(0, kRun);
  Words theirs(kRun + 1);
  for (std::string& qp : theirs) qp = third.Make();
  for (size_t i = 0; i < kRun; ++i) ASSERT_EQ(third.Connect(theirs[i], ends_[0]->Make()), "ok");
  ASSERT_TRUE(IsHeld(theirs.back()));
  const int before = Questions();
  ASSERT_EQ(ends_[0]->Connect(qps_[0][kRun], theirs.back()), "ok");
  EXPECT_EQ(Questions(), before + 1);
}

// The far node keeps it only so long if a QP there comes and goes.
TEST_F(Advance, SparesNoConnectAfterTenSeconds) {
  StartJobs();
  MakePairs(kReach);
  for (size_t pair = 0; pair < kRun; ++pair) ASSERT_EQ(ConnectEnd(0, pair), "ok");
  sleep(10);
  for (size_t pair = 0; pair < kRun; ++pair) ASSERT_EQ(ConnectEnd(1, pair), "ok");
  ASSERT_TRUE(IsHeld(qps_[1][kRun]));
  const int before = Questions();
  ASSERT_EQ(ConnectEnd(0, kRun), "ok");
  EXPECT_EQ(Questions(), before + 1);
}

TEST_F(Advance, AWithdrawalThatIsLateUndoesNoDeclarationOfALaterQp) {
  StartJobs();
  const std::string sandbox = SandboxOf("job:1+0");
  const uint32_t far = Number(ends_[1]->Make());
  const auto declare = [&](control::Advance advance) {
    return Declare(sandbox, {{far, 900'000, false, 0, std::move(advance)}}).findings.at(0).reserved;
  };
  const auto withdraw = [&](control::Advance advance) {
    AnswerOn(SendQuestion(sandbox, {{.advance = std::move(advance)}}, {},
                          control::Question::Of::kWithdrawal));
  };
  const std::vector<uint32_t> numbers = {900'001, 900'002};
  ASSERT_EQ(declare({1, numbers}), numbers);
  EXPECT_THAT(declare({2, numbers}), testing::IsEmpty());
  Declare(sandbox, {{far, 900'001}, {.peer_qp = far, .own_qp = 900'002, .own_advance = 1}});
  withdraw({1, numbers});
  EXPECT_TRUE(Eventually([&] { return !IsHeld("900002"); }));
  EXPECT_TRUE(IsHeld("900001"));

  ASSERT_THAT(declare({3, {900'002, 900'003}}), testing::SizeIs(2));
  withdraw({1, {900'002}});
  withdraw({3, {900'003}});
  EXPECT_TRUE(Eventually([&] { return !IsHeld("900003"); }));
  EXPECT_TRUE(IsHeld("900002"));
}

TEST_F(Advance, NorAConnectCanDeclareANeighboursQp) {
  StartJobs();
  const std::string theirs = Job(4, "'192.0.2.1'").Make();
  MakePairs(kRun);
  const std::string misnamed = ends_[0]->Say("make", theirs);
  const std::string honest = ends_[0]->Make();
  ConnectPairs(0, kRun);
  EXPECT_TRUE(IsHeld(honest));
  EXPECT_FALSE(IsHeld(theirs));
  EXPECT_EQ(ends_[0]->Connect(misnamed, ends_[1]->Make()), "EACCES");
  EXPECT_FALSE(IsHeld(theirs));
}

TEST(AdvanceWindow, GrowsWithARunAndBeginsAgainAfterIt) {
  broker::Advances::Window window;
  std::map<uint32_t, size_t> due;
  const auto connect = [&](uint32_t first, uint32_t last, uint16_t peer) {
    due.clear();
    for (uint32_t handle = first; handle <= last; ++handle) {
      if (const size_t size = window.After(handle, {.peer = {.lid = peer}})) due[handle] = size;
    }
    return due;
  };
  using Due = decltype(due);
  EXPECT_EQ(connect(1, 400, 1),
            (Due{{8, 16}, {16, 32}, {32, 64}, {64, 128}, {128, 256}, {256, 256}, {384, 256}}));
  EXPECT_EQ(connect(401, 410, 2), (Due{{408, 16}}));
  EXPECT_EQ(connect(1, 10, 2), (Due{{8, 16}}));
}

}  // namespace
}  // namespace rdmashim::test
