// `rdmashim top`. tmux gives it a pseudo-terminal, and says what the screen then shows.
#include <gmock/gmock.h>

#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

RDMASHIM_USER_SUITE(Top);

class Terminal {
 public:
  explicit Terminal(const std::string& script) {
    Tmux({"new-session", "-d", "-x", "120", "-y", "20", script + "; exec sleep 100"});
  }
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() { Tmux({"kill-server"}); }  // NOLINT(bugprone-exception-escape): it ends the test

  std::string Tmux(const Words& words) {
    const Outcome outcome = Outside::Run(
        Join({"env", "SHELL=/bin/sh", "tmux", "-S", folder_.path() + "/socket"}, words));
    EXPECT_EQ(outcome.status, 0) << outcome;
    return outcome.out;
  }

  void Await(const testing::Matcher<std::string>& matcher) {
    std::string screen;
    Eventually([&] { return matcher.Matches(screen = Tmux({"capture-pane", "-p"})); });
    EXPECT_THAT(screen, matcher);
  }

 private:
  Scratch folder_;
};

// Four connections to one peer and two to another, and one refusal.
void ConnectToTwoPeers() {
  const std::array<Loopback, 3> loops = {Loopback(false, false, "rxe1", kAddress1),
                                         Loopback(false, false, "rxe1", kAddress1), Loopback()};
  EXPECT_EQ(CreateQp(loops[0].pd, loops[0].cq, IBV_QPT_UC), nullptr);
}
constexpr const char* kWatchedPolicy = "rdma = {qp_types = 'rc', limits.qps = 20}";

TEST_P(Top, FollowsKeysAResizeAndTheSandboxes) {
  const Outside outside;
  Confined(kWatchedPolicy, [] {
    ConnectToTwoPeers();
    Terminal terminal(
        "before=$(stty -g); " + Built("rdmashim") +
        " top --interval 0.25; echo status $?; [ $before = $(stty -g) ] && echo same");
    terminal.Await(AllOf(HasSubstr("sandboxes 1, connections 6"), HasSubstr("qps 6 of 20"),
                         ContainsRegex("refused .*rdma.qp_types")));
    terminal.Tmux({"send-keys", "g", "s", "s"});
    terminal.Await(ContainsRegex("PEER.*\n198.51.100.1 +4 .*\n192.0.2.1 +2 "));
    terminal.Tmux({"send-keys", "r"});
    terminal.Await(ContainsRegex("PEER.*\n192.0.2.1 +2 .*\n198.51.100.1 +4 "));

    terminal.Tmux({"resize-window", "-x", "12", "-y", "4"});
    terminal.Await("sandboxes 1,\nq quits; g:\nPEER\n192.0.2.1\n");
    terminal.Tmux({"send-keys", "Down"});
    terminal.Await(HasSubstr("PEER\n198.51.100.1\n"));
    terminal.Tmux({"resize-window", "-x", "1", "-y", "1"});
    terminal.Tmux({"resize-window", "-x", "100", "-y", "30"});
    const Loopback more;
    terminal.Await(AllOf(HasSubstr("connections 8"), ContainsRegex("192.0.2.1 +4 ")));
    terminal.Tmux({"send-keys", "q"});
    terminal.Await(HasSubstr("status 0\nsame\n"));
  });
}

TEST_P(Top, PrintsOnceWhereItCannotDraw) {
  const Outside outside;
  Confined(kWatchedPolicy, [] {
    ConnectToTwoPeers();
    const Outcome piped = Outside::Rdmashim({"top", "--by", "peer", "--sort", "name"});
    EXPECT_EQ(piped.status, 0);
    EXPECT_THAT(piped.out, AllOf(ContainsRegex("\n192.0.2.1 +2 .*\n198.51.100.1 +4 "),
                                 Not(HasSubstr("\x1b"))));
    EXPECT_EQ(Outside::Report({"top"})["peers"].size(), 2);
    Terminal("for name in dumb nonesuch; do TERM=$name " + Built("rdmashim") +
             " top; echo status $?; done")
        .Await(ContainsRegex("qps 6 of 20.*status 0.*qps 6 of 20.*status 0"));
  });
}

}  // namespace
}  // namespace rdmashim::test
