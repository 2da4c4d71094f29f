// `rdmashim apply` and `rdmashim cut`, on programs that resist them.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <thread>

#include "control/outside_proof.h"
#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

RDMASHIM_USER_SUITE(ChangeRaces);
RDMASHIM_GUEST_SUITE(ChangeGuard);

TEST_P(ChangeRaces, NoPacketFollowsAChangeThoughTheProgramReconnectsInALoop) {
  const Outside outside;
  Inside({.policy = "", .env = {"RDMASHIM_LOG=error"}, .timeout = LongestTimeout()}, [] {
    const Loopback loop;
    const std::string id = OwnStatus()["sandbox"];
    const Scratch folder;
    const std::string allowing = folder.Write("allowing.toml", "");
    const std::array<Words, 3> changes = {
        {{"cut", id},
         {"cut", id, "--peer", kAddress0},
         {"apply", id, folder.Write("no.toml", "rdma.peers = []")}}};
    std::atomic<int> attempts = 0;
    // It sends also after a refusal, in case the QP was left connected.
    const auto reconnect = [&](const std::stop_token& stop, ibv_qp* qp) {
      for (; !stop.stop_requested(); ++attempts) {
        PostWrite(qp);
        usleep(500);
        ConnectToItself(qp);
        std::array<ibv_wc, 8> flushed{};
        ibv_poll_cq(loop.cq, flushed.size(), flushed.data());
      }
    };
    const std::jthread one(reconnect, loop.sender);
    const std::jthread other(reconnect, loop.receiver);
    for (int round = 0; round < Rounds(15, 1000) && !HasFailure(); ++round) {
      const Outcome changed = Outside::Rdmashim(changes[static_cast<size_t>(round) % 3]);
      const long sent = PortCounter("sent_pkts");
      ASSERT_EQ(changed.status, 0) << changed;
      const int before = attempts;
      ASSERT_TRUE(Eventually([&] { return attempts > before + 8; }));
      EXPECT_EQ(PortCounter("sent_pkts"), sent) << "in round " << round;
      ASSERT_EQ(
          Outside::Rdmashim(round % 3 == 2 ? Words{"apply", id, allowing} : Words{"uncut", id})
              .status,
          0);
      ASSERT_TRUE(Eventually([&] { return PortCounter("sent_pkts") > sent; }));
    }
  });
}

// The kernel takes the program's word for the present state, so this names no peer.
TEST_P(ChangeGuard, AQpThatWasCutCannotBeRevivedOnItsOldPath) {
  const Outside outside;
  NativeAndConfined("", [](bool confined) {
    const Loopback loop;
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_ERR;
    if (confined) {
      ASSERT_EQ(Outside::Rdmashim({"cut", Outside::Self(), "--peer", kAddress0}).status, 0);
    } else {
      for (ibv_qp* qp : {loop.sender, loop.receiver}) ibv_modify_qp(qp, &attr, IBV_QP_STATE);
    }
    ASSERT_EQ(Outside::ReadyQps(), 0);
    attr.qp_state = attr.cur_qp_state = IBV_QPS_RTS;
    EXPECT_EQ(ibv_modify_qp(loop.sender, &attr, IBV_QP_STATE | IBV_QP_CUR_STATE),
              confined ? EACCES : 0);
    EXPECT_EQ(Outside::ReadyQps(), confined ? 0 : 1);
  });
}

TEST_P(ChangeGuard, AUdQpCannotPassForAConnectedOne) {
  const Outside outside;
  Confined("", [] {
    const Loopback loop;
    ibv_qp* qp = CreateReadyUdQp(loop.pd, loop.cq);
    ibv_qp_attr attr{};
    attr.ah_attr = PathTo("192.0.2.9");
    ASSERT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_DEST_QPN | IBV_QP_AV), 0);
    EXPECT_EQ(Outside::Rdmashim({"cut", Outside::Self(), "--peer", kAddress0}).status, 1);
    EXPECT_EQ(Outside::Report({"cut", Outside::Self()})["cut"].size(), 1);
  });
}

TEST_P(ChangeGuard, AnIdThatHadItsRouteAlreadyCannotConnectOnceRdmaCmIsOff) {
  const Outside outside;
  Confined("", [] {
    const CmPair pair({kAddress0, 7602});
    rdma_cm_id* id = CreateId(rdma_create_event_channel());
    SocketAddress address(kAddress0, 7602);
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, address.get(), 5000), 0);
    NextEvent(id->channel);
    ASSERT_EQ(rdma_resolve_route(id, 5000), 0);
    NextEvent(id->channel);
    const Outcome applied = Outside::Apply("rdma.rdma_cm = false");
    EXPECT_EQ(applied.status, 1);
    EXPECT_THAT(applied.out, HasSubstr("which rdma_cm has made already"));
    rdma_conn_param parameters{};
    EXPECT_EQ(ErrorOf(rdma_connect(id, &parameters)), EOPNOTSUPP);
    EXPECT_EQ(Outside::Apply("").status, 0);
    EXPECT_EQ(ErrorOf(rdma_connect(id, &parameters)), 0);
  });
}

TEST_P(ChangeGuard, AJobCannotKeepItsOwnerFromCuttingIt) {
  const Outside outside;
  Confined("", [] {
    const Loopback loop;
    const std::string id = OwnStatus()["sandbox"];
    std::vector<UniqueFd> silent(20);
    for (UniqueFd& link : silent) link = CallBroker(id);
    EXPECT_THAT(Exchange(silent.back(), control::StatusRequest()).status().ToString(),
                HasSubstr("too many callers"));
    EXPECT_EQ(Outside::Report({"cut", id})["cut"].size(), 2);
  });
}

void ExpectBothAreListedAndCut() {
  EXPECT_EQ(Outside::ReadyQps(), 2);
  const Json listed = Outside::Report({"connections"})["connections"];
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0]["state"], "rts");
  EXPECT_EQ(Outside::Report({"cut", Outside::Self()})["cut"].size(), 2);
  EXPECT_EQ(Outside::ReadyQps(), 0);
}

TEST_P(ChangeGuard, AContextThatLivesOnInADupInAChildOrAfterAnExecIsCut) {
  const Outside outside;
  Confined("", [] {
    const Loopback loop;
    ASSERT_GE(dup(loop.context->cmd_fd), 0);
    close(loop.context->cmd_fd);
    ExpectBothAreListedAndCut();
  });
  Confined("", [] {
    const Loopback loop;
    const pid_t child = fork();
    if (child == 0) _exit(pause());
    close(loop.context->cmd_fd);
    ExpectBothAreListedAndCut();
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  });
  Confined("", [] {
    if (getenv("AFTER_EXEC") == nullptr) {
      const Loopback loop;
      fcntl(loop.context->cmd_fd, F_SETFD, 0);
      ExecSelf("AFTER_EXEC");
    }
    ExpectBothAreListedAndCut();
  });
}

TEST_P(ChangeGuard, AContextThatOnlyAMappingHoldsIsNamed) {
  const Outside outside;
  Confined("", [] {
    const Loopback loop;
    close(loop.context->cmd_fd);
    const Outcome outcome = Outside::Rdmashim({"cut", Outside::Self()});
    EXPECT_EQ(Outside::ReadyQps(), 2);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.out, HasSubstr("is still connected to 192.0.2.1, as its context lives on"));
  });
}

// Another sandbox.
class Neighbour {
 public:
  explicit Neighbour(User user) {
    if (!GuestTest::IsOuter()) return;
    child_.emplace(Launch{.argv = {"sh", "-c", "echo up; exec sleep 100"}, .user = user});
    EXPECT_TRUE(Eventually([&] { return !child_->OutputSoFar().empty(); }));
  }

 private:
  std::optional<Child> child_;
};

TEST_P(ChangeGuard, AConfinedProgramCannotChangeItselfOrANeighbour) {
  const Outside outside;
  const Neighbour neighbour(GetParam());
  Confined("rdma.peers = []", [] {
    const Json before = Outside::Report({"status"})["sandboxes"];
    ASSERT_EQ(before.size(), 2);
    const Scratch folder;
    const std::string wide = folder.Write("wide.toml", "");
    for (const Json& sandbox : before) {
      const Words apply = {Built("rdmashim"), "apply", sandbox["sandbox"], wide};
      const Outcome with_shim = Execute({.argv = apply, .mode = Mode::kNative});
      EXPECT_EQ(with_shim.status, 125);
      EXPECT_THAT(with_shim.err, HasSubstr("only a process outside every sandbox"));
      const Outcome without =
          Execute({.mode = Mode::kNative, .before_exec = [&] {
                     const std::array argv = {apply[0].c_str(), apply[1].c_str(), apply[2].c_str(),
                                              apply[3].c_str(), static_cast<const char*>(nullptr)};
                     syscall(SYS_execve, argv[0], argv.data(), nullptr);
                   }});
      EXPECT_EQ(without.status, 125);
      EXPECT_THAT(without.err, HasSubstr("only a process outside every sandbox"));
    }
    for (const Json& sandbox : Json(Outside::Report({"status"})["sandboxes"])) {
      EXPECT_EQ(sandbox["generation"], 0);
      EXPECT_EQ(Outside::Rdmashim({"apply", sandbox["sandbox"], wide}).status, 0);
    }
  });
}

// A program can pose as a broker, and is then sent a proof by `rdmashim apply --all`.
TEST(ChangeProof, HoldsOnlyForTheSandboxThatItWasMadeFor) {
  for (const bool relayed : {false, true}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    const UniqueFd caller(ends[0]);
    const UniqueFd broker(ends[1]);
    const control::ProvingChild child("0123456789ab", caller.get());
    UniqueFd proof;
    control::Frame frame;
    ASSERT_TRUE(control::Receive(broker.get(), frame, &proof));
    EXPECT_EQ(control::ProvesOutside(proof, relayed ? "ba9876543210" : "0123456789ab"), !relayed);
    EXPECT_FALSE(control::ProvesOutside(caller, "0123456789ab"));
  }
}

}  // namespace
}  // namespace rdmashim::test
