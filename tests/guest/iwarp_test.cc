// iWARP, on the kernel's software driver for it, siw.
#include <gmock/gmock.h>

#include "absl/strings/match.h"
#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"
#include "tests/guest/siw.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;

class Iwarp : public GuestTest {
  const Siw device_;
};
INSTANTIATE_TEST_SUITE_P(, Iwarp, testing::Values(User::kNobody), UserName);

TEST_P(Iwarp, RpingMovesDataUnderEachRuleThatAllowsIt) {
  for (const auto& [policy, refusal] :
       {std::pair("rdma = {devices = 'siw0', peers = 'self', limits.qps = 1}", ""),
        {"rdma.peers = '192.0.2.0/24'", "rdma.peers"},
        {"rdma.remote_access = []", "rdma.remote_access"}}) {
    const uint16_t port = FreshPort();
    const Words rping = {"rping", "-a", kSiwAddress, "-p", std::to_string(port), "-C", "3", "-V"};
    const Pair pair =
        RunPair({.argv = Join(rping, {"-s"}), .user = GetParam()},
                {.argv = Join(rping, {"-c"}), .user = GetParam(), .policy = policy}, port);
    EXPECT_EQ(pair.client.status == 0, *refusal == '\0') << policy << pair.client << pair.server;
    EXPECT_EQ(pair.client.Messages().empty(), *refusal == '\0');
    EXPECT_THAT(pair.client.err, HasSubstr(refusal));
  }
}

TEST_P(Iwarp, SelfIsTheOwnerOfTheTcpPort) {
  for (const User listener : {User::kNobody, User::kRoot}) {
    for (const char* policy : {"", "rdma.peers = 'self'"}) {
      const uint16_t port = FreshPort();
      const Words rping = {"rping", "-a", kSiwAddress, "-p", std::to_string(port), "-C", "1"};
      // rping waits for ever for a thread of its own when rdma_connect fails.
      const Pair pair = RunPair({.argv = Join(rping, {"-s"}), .user = listener},
                                {.argv = Join({"timeout", "10"}, Join(rping, {"-c"})),
                                 .user = GetParam(),
                                 .policy = policy},
                                port);
      const bool is_refused = listener == User::kRoot && *policy != '\0';
      EXPECT_EQ(pair.client.status != 0, is_refused) << pair.client;
      EXPECT_EQ(absl::StrContains(pair.client.err, "does not name the owner"), is_refused);
    }
  }
}

// Not with rping, which waits for ever for a thread of its own when rdma_connect fails.
TEST_P(Iwarp, AConnectionNeedsItsTrafficClass) {
  const Outcome outcome = NativeAndConfined("rdma.traffic_classes = 8", [](bool confined) {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice("siw0"));
    ibv_qp* qp = CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0));
    ASSERT_NE(qp, nullptr);
    rdma_cm_id* listener = CreateId(rdma_create_event_channel());
    SocketAddress address(kSiwAddress, confined ? 7533 : 7534);
    uint8_t tos = 8;
    ASSERT_EQ(rdma_set_option(listener, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1), 0);
    ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
    EXPECT_EQ(Connect(CreateId(rdma_create_event_channel()), address, "", qp->qp_num),
              confined ? EACCES : 0);
  });
  EXPECT_THAT(outcome.err, HasSubstr("rdma.traffic_classes"));
}

// siw ignores an id's type of service, so its sockets cannot show the class.
TEST_P(Iwarp, BothEndsPassTheRuleWithTheClassThatIsSet) {
  Confined("rdma = { traffic_classes = 8, set.traffic_class = 8 }", [] {
    const CmPair pair({kSiwAddress, 7535});
    EXPECT_NE(pair.server->qp, nullptr);
  });
}

TEST_P(Iwarp, AConnectionIsListedAndCut) {
  const Outside outside;
  Confined("", [] {
    const CmPair pair({kSiwAddress, 7532});
    const Json listed = Outside::Report({"connections"})["connections"];
    ASSERT_EQ(listed.size(), 2) << listed;
    EXPECT_EQ(listed[0]["peer"], kSiwAddress);
    EXPECT_EQ(listed[0]["sent_per_second"], nullptr);
    EXPECT_EQ(Outside::ReadyQps(), 2);
    EXPECT_FALSE(Outside::Report({"cut", Outside::Self(), "--peer", kSiwAddress})["cut"].empty());
    EXPECT_EQ(NextEvent(pair.client->channel), RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(NextEvent(pair.server->channel), RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(Outside::ReadyQps(), 0);
  });
}

TEST_P(Iwarp, AnotherTenantsQpCannotBeConnected) {
  Launch launch;
  // siw cannot remove a device while a context is open, or one of its queues is mapped.
  std::unique_ptr<ibv_context, decltype(&ibv_close_device)> context(nullptr, ibv_close_device);
  std::unique_ptr<ibv_cq, decltype(&ibv_destroy_cq)> cq(nullptr, ibv_destroy_cq);
  std::unique_ptr<ibv_qp, decltype(&ibv_destroy_qp)> qp(nullptr, ibv_destroy_qp);
  if (IsOuter()) {
    context.reset(OpenDevice("siw0"));
    cq.reset(ibv_create_cq(context.get(), 4, nullptr, nullptr, 0));
    qp.reset(CreateQp(ibv_alloc_pd(context.get()), cq.get()));
    ASSERT_NE(qp, nullptr);
    launch.env = {"THEIR_QP=" + std::to_string(qp->qp_num)};
  }
  const Outcome outcome = NativeAndConfined(
      "",
      [](bool confined) {
        rdma_cm_id* listener = CreateId(rdma_create_event_channel());
        SocketAddress address(kSiwAddress, confined ? 7530 : 7531);
        ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
        EXPECT_EQ(Connect(CreateId(rdma_create_event_channel()), address, "",
                          std::stoul(getenv("THEIR_QP"))),
                  confined ? EACCES : 0);
      },
      launch);
  EXPECT_THAT(outcome.err, HasSubstr("no live thread of this sandbox made QP"));
}

}  // namespace
}  // namespace rdmashim::test
