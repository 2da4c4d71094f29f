// A broker's questions, against a stand-in for the agent that answers when the test does.
#include "broker/peers/agent_link.h"

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <filesystem>
#include <future>

#include "absl/strings/str_cat.h"
#include "base/unix_socket.h"
#include "broker/peers/advances.h"
#include "tests/support/launch.h"

namespace rdmashim::broker {
namespace {

class Gathering : public testing::Test {
 protected:
  struct Asked {
    UniqueFd link;
    control::Question question;
  };

  // The first call of a link announces its sandbox.
  Asked Start(std::chrono::milliseconds gathering) {
    broker_.emplace("ab", path_, gathering);
    Ask(0);
    Asked first = {UniqueFd(accept(server_.get(), nullptr, nullptr)), {}};
    EXPECT_TRUE(std::holds_alternative<control::Announcement>(Read(first.link)));
    control::SendMessage(first.link.get(), control::Done());
    first.question = std::get<control::Question>(Read(first.link));
    return first;
  }

  void Ask(uint32_t peer_qp, uint16_t peer_lid = 1) {
    answers_[peer_qp] = std::async(std::launch::async, [=, this] {
      const auto answer =
          broker_->Ask(control::Question::Of::kQp, {{}, {.lid = peer_lid}, peer_qp});
      return answer.ok() ? answer->peer.names : std::string(answer.status().message());
    });
  }

  Asked AcceptQuestion() {
    UniqueFd link(accept(server_.get(), nullptr, nullptr));
    control::Question question = std::get<control::Question>(Read(link));
    return {std::move(link), std::move(question)};
  }

  static control::Message Read(const UniqueFd& link) {
    control::Frame frame;
    EXPECT_TRUE(control::Receive(link.get(), frame));
    return control::ReceiveMessage(link.get(), frame).value();
  }

  static std::string AnswerFor(uint32_t qp) {
    return std::array<std::string, 3>{"job\n", "", absl::StrCat("not ", qp)}[qp % 3];
  }
  static void Answer(const UniqueFd& link, const control::Question& question) {
    control::Owners answer = {{{.names = AnswerFor(0)}}};
    for (const control::QpPair& one : question.connects) {
      answer.findings.push_back({one.peer_qp % 3 == 0 ? std::optional(0U) : std::nullopt,
                                 one.peer_qp % 3 == 2 ? AnswerFor(one.peer_qp) : ""});
    }
    control::SendMessage(link.get(), answer);
  }

  const test::Scratch folder_;
  const std::string path_ = folder_.path() + "/agent";
  const UniqueFd server_ = UnixSocket(SOCK_SEQPACKET, path_, SocketEnd::kListening);
  std::optional<AgentLink> broker_;
  std::map<uint32_t, std::future<std::string>> answers_;
};

TEST_F(Gathering, ConnectsThatWaitShareOneQuestionAndEachGetsItsOwnAnswer) {
  constexpr uint32_t kWaiting = 12;
  const Asked first = Start(std::chrono::minutes(1));
  for (uint32_t qp = 1; qp <= kWaiting; ++qp) Ask(qp);
  // Another address has a lane of its own.
  Ask(kWaiting + 1, 2);
  const Asked other = AcceptQuestion();
  EXPECT_EQ(other.question.peer.lid, 2);
  EXPECT_EQ(answers_[kWaiting].wait_for(std::chrono::milliseconds(200)),
            std::future_status::timeout);

  Answer(first.link, first.question);
  size_t questions = 0;
  for (size_t asked = 0; asked < kWaiting; ++questions) {
    const auto question = std::get<control::Question>(Read(first.link));
    asked += question.connects.size();
    Answer(first.link, question);
  }
  EXPECT_LT(questions, kWaiting / 2);
  Answer(other.link, other.question);
  for (auto& [qp, answer] : answers_) EXPECT_EQ(answer.get(), AnswerFor(qp));
}

TEST_F(Gathering, AConnectThatNeedsNoAnswerAnyMoreIsLeftOut) {
  const Asked first = Start(std::chrono::minutes(1));
  std::atomic<bool> is_needed = true;
  const auto prepare = [&] { return is_needed ? std::optional(control::QpPair{3}) : std::nullopt; };
  auto withdrawn = std::async(std::launch::async, [&] {
    return broker_->Ask(control::Question::Of::kQp, {{}, {.lid = 1}, 3}, prepare);
  });
  Ask(6);
  EXPECT_EQ(withdrawn.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  is_needed = false;
  Answer(first.link, first.question);
  const auto question = std::get<control::Question>(Read(first.link));
  EXPECT_THAT(question.connects, testing::ElementsAre(control::QpPair{6}));
  Answer(first.link, question);
  EXPECT_EQ(withdrawn.get().value().peer.names, "");
  EXPECT_EQ(answers_[6].get(), "job\n");
}

TEST_F(Gathering, ALackOfMemoryFailsTheQuestionAndLeavesItsLaneFree) {
  const Asked first = Start(std::chrono::minutes(1));
  Answer(first.link, first.question);
  answers_[0].wait();
  const auto fail = []() -> std::optional<control::QpPair> { throw std::bad_alloc(); };
  EXPECT_TRUE(absl::IsResourceExhausted(
      broker_->Ask(control::Question::Of::kQp, {{}, {.lid = 1}, 3}, fail).status()));
  Ask(3);
  Answer(first.link, std::get<control::Question>(Read(first.link)));
  EXPECT_EQ(answers_[3].get(), "job\n");
}

TEST_F(Gathering, AWithdrawalThatFailsIsSentAgain) {
  const Asked first = Start(AgentLink::kLongestGathering);
  Answer(first.link, first.question);
  answers_.clear();
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto idle = threads();
  Advances advances(*broker_);
  { const Advances::Ticket ticket(advances, {{}, {.lid = 1}, 5}, 77, 30, false); }
  const auto question = std::get<control::Question>(Read(first.link));
  EXPECT_EQ(question.connects.at(0).advance, (control::Advance{77, {30}}));
  control::Send(first.link.get(), control::Kind::kError, "it is out of reach");
  EXPECT_EQ(std::get<control::Question>(Read(first.link)).connects, question.connects);
  Answer(first.link, question);
  EXPECT_TRUE(test::Eventually([&] { return threads() <= idle; }));
}

TEST_F(Gathering, ASlowAnswerHoldsUpNoOtherConnect) {
  const Asked slow = Start(AgentLink::kLongestGathering);
  Ask(3);
  const Asked next = AcceptQuestion();
  Answer(next.link, next.question);
  EXPECT_EQ(answers_[3].get(), "job\n");
  control::Send(slow.link.get(), control::Kind::kError, "it is out of reach");
  EXPECT_EQ(answers_[0].get(), "it is out of reach");
}

}  // namespace
}  // namespace rdmashim::broker
