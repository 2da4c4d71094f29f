// Jobs of the stand-in for Slurm on a node with an agent, each of which is a qp_puppet.
#pragma once

#include <list>

#include "base/unix_socket.h"
#include "control/messages.h"
#include "tests/guest/slurm_fixture.h"
#include "tests/guest/tenant.h"

namespace rdmashim::test {

// Connects a QP of each to the other's, and returns the first's result and then the second's.
inline std::string Meet(Tenant& one, Tenant& other, const std::string& address = kAddress0) {
  const std::string ours = one.Make();
  const std::string theirs = other.Make();
  const std::string first = one.Connect(ours, theirs, address);
  return first + " " + other.Connect(theirs, ours, address);
}

// Every job of the stand-in for Slurm is one user's, in one account.
class NamedOwners : public Slurm {
 protected:
  void SetUp() override {
    Shell(Built("rdmashim-agent") + " key");
    StartSlurmd();
    StartAgent();
  }
  void TearDown() override {
    tasks_.clear();
    Shell("pkill -KILL -x qp_puppet || :");
    Slurm::TearDown();
    EXPECT_TRUE(Eventually([] { return !Exists("/run/rdmashim/holds"); }));
    agent_.reset();
    Shell("rm -r /etc/rdmashim/agent.key /run/rdmashim-agent");
  }

  void StartAgent() {
    agent_.emplace(Launch{.argv = {Built("rdmashim-agent"), "serve", "--listen", "127.0.0.1",
                                   "--metrics", "127.0.0.1"},
                          .mode = Mode::kNative});
    ASSERT_TRUE(Eventually([] { return IsListening(9478) && IsListening(9477); }));
  }

  Tenant& Job(int id, const std::string& peers, const Words& options = {}) {
    const std::string name = absl::StrCat("job", id);
    files_.emplace_back("policies/" + name + ".toml", "rdma.peers = " + peers);
    const Words which = Join({absl::StrCat("--job=", id), "--rdma-policy=" + name}, options);
    EXPECT_EQ(Hooks(Join({"prolog"}, which)).err, "");
    Tenant& task = tasks_.emplace_back(device_);
    task.Start({.argv = Standin(Join(Join({"step"}, which), {"exec " + task.command})),
                .mode = Mode::kNative});
    return task;
  }

  // That the brokers have put to the agent.
  static int Questions() {
    return std::stoi(
        Shell("busybox wget -qO- http://127.0.0.1:9477/metrics | "
              "sed -n 's/^rdmashim_agent_questions_total //p'"));
  }

  static Json RefusalsOf(const std::string& job) {
    return Json::parse(Rdmashim({"status", job, "--json"}).out)["sandboxes"][0]["recent_refusals"];
  }

  // As that sandbox's broker would, between two QPs at rxe0's address.
  static UniqueFd SendQuestion(const std::string& sandbox, std::vector<control::QpPair> connects,
                               UniqueFd link = {},
                               control::Question::Of of = control::Question::Of::kQp) {
    const control::Address address = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1}};
    if (!link) link = UnixSocket(SOCK_SEQPACKET, control::kAgentSocket, SocketEnd::kConnected);
    EXPECT_TRUE(control::SendMessage(
        link.get(), control::Question{sandbox, of, address, address, std::move(connects)}));
    return link;
  }
  static control::Owners AnswerOn(const UniqueFd& link) {
    control::Frame frame;
    EXPECT_TRUE(control::Receive(link.get(), frame));
    return std::get<control::Owners>(control::ReceiveMessage(link.get(), frame).value());
  }
  static control::Owners Declare(const std::string& sandbox,
                                 std::vector<control::QpPair> connects) {
    return AnswerOn(SendQuestion(sandbox, std::move(connects)));
  }
  static std::string SandboxOf(const std::string& job) {
    return Json::parse(Rdmashim({"status", job, "--json"}).out)["sandboxes"][0]["sandbox"];
  }

  std::optional<Child> agent_;
  std::string device_ = "rxe0";  // of the jobs that start next

 private:
  std::list<SiteFile> files_;
  std::list<Tenant> tasks_;
};

}  // namespace rdmashim::test
