// The parts of rdma_cm that the stock programs leave out, and its one node for every device.
#include "base/poll_now.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::Contains;
using testing::HasSubstr;

RDMASHIM_GUEST_SUITE(Cm);

TEST_P(Cm, AnIdMigratesWithItsEvents) {
  for (const char* policy : {"", "rdma.devices = ['rxe0']"}) {
    NativeAndConfined(policy, [](bool /*confined*/) {
      rdma_event_channel* other = rdma_create_event_channel();
      rdma_cm_id* id = CreateId(rdma_create_event_channel());
      ASSERT_EQ(rdma_resolve_addr(id, nullptr, SocketAddress(kAddress0, 7004).get(), 5000), 0);
      ASSERT_EQ(rdma_migrate_id(id, other), 0);
      EXPECT_EQ(NextEvent(other), RDMA_CM_EVENT_ADDR_RESOLVED);
      EXPECT_EQ(rdma_destroy_id(id), 0);
    });
  }
}

TEST_P(Cm, OptionsReachTheKernel) {
  NativeAndConfined("", [](bool /*confined*/) {
    rdma_event_channel* channel = rdma_create_event_channel();
    const auto bind_with = [&](int reuse) {
      rdma_cm_id* id = CreateId(channel);
      EXPECT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &reuse, sizeof reuse),
                0);
      return ErrorOf(rdma_bind_addr(id, SocketAddress(kAddress0, 7005).get()));
    };
    EXPECT_EQ(bind_with(1), 0);
    EXPECT_EQ(bind_with(1), 0);
    EXPECT_EQ(bind_with(0), EADDRINUSE);
    int value = 0;
    EXPECT_EQ(ErrorOf(rdma_set_option(CreateId(channel), RDMA_OPTION_ID, 99, &value, 4)), ENOSYS);
  });
}

TEST_P(Cm, MulticastGroupsAreJoinedAndLeft) {
  NativeAndConfined("rdma.devices = ['rxe0']", [](bool /*confined*/) {
    rdma_event_channel* channel = rdma_create_event_channel();
    rdma_cm_id* id = CreateId(channel, RDMA_PS_UDP);
    ASSERT_EQ(rdma_bind_addr(id, SocketAddress(kAddress0, 0).get()), 0);
    SocketAddress group("239.1.2.3", 0);
    ASSERT_EQ(ErrorOf(rdma_join_multicast(id, group.get(), nullptr)), 0);
    EXPECT_EQ(NextEvent(channel), RDMA_CM_EVENT_MULTICAST_JOIN);
    EXPECT_EQ(rdma_leave_multicast(id, group.get()), 0);
  });
}

TEST_P(Cm, ARejectionCarriesItsPrivateData) {
  NativeAndConfined("", [](bool /*confined*/) {
    SocketAddress address(kAddress0, 7006);
    rdma_cm_id* listener = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
    rdma_cm_id* client = CreateId(rdma_create_event_channel());
    ASSERT_EQ(Connect(client, address, "knock"), 0);

    rdma_cm_event* event = nullptr;
    ASSERT_EQ(rdma_get_cm_event(listener->channel, &event), 0);
    EXPECT_STREQ(static_cast<const char*>(event->param.conn.private_data), "knock");
    EXPECT_EQ(rdma_reject(event->id, "no", 3), 0);
    ASSERT_EQ(rdma_get_cm_event(client->channel, &event), 0);
    EXPECT_EQ(event->event, RDMA_CM_EVENT_REJECTED);
    EXPECT_STREQ(static_cast<const char*>(event->param.conn.private_data), "no");
  });
}

TEST_P(Cm, AHiddenDeviceCannotBeBoundOrReached) {
  const Outcome outcome = NativeAndConfined("rdma.devices = ['rxe0']", [](bool confined) {
    rdma_event_channel* channel = rdma_create_event_channel();
    SocketAddress hidden(kAddress1, 7007);
    EXPECT_EQ(ErrorOf(rdma_bind_addr(CreateId(channel), hidden.get())), confined ? ENODEV : 0);
    EXPECT_EQ(ErrorOf(rdma_bind_addr(CreateId(channel), SocketAddress(kAddress0, 7007).get())), 0);

    rdma_cm_id* id = CreateId(channel);
    ASSERT_EQ(rdma_resolve_addr(id, nullptr, hidden.get(), 5000), 0);
    EXPECT_EQ(NextEvent(channel),
              confined ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED);
    // A program that goes on regardless gets no further.
    id->verbs = OpenDevice();
    EXPECT_EQ(ErrorOf(rdma_resolve_route(id, 5000)), confined ? ENODEV : 0);
  });
  EXPECT_THAT(outcome.Messages(), Contains(HasSubstr("rdma.devices leaves out rxe1")));
}

TEST_P(Cm, AWildcardListenerHearsOnlyGrantedDevices) {
  const uint16_t port = FreshPort();
  const Words rping = {"rping", "-p", std::to_string(port), "-C", "2", "-V"};
  const auto connect = [&](const char* address) {
    return Execute({.argv = Join(rping, {"-c", "-a", address}), .mode = Mode::kNative});
  };
  for (const bool both : {true, false}) {
    Child server({.argv = Join(rping, {"-s", "-a", "0.0.0.0"}),
                  .user = GetParam(),
                  .policy = both ? "" : "rdma.devices = ['rxe0']"});
    ASSERT_TRUE(Eventually([&] { return IsListening(port); }));
    const Outcome client = connect(kAddress1);
    EXPECT_EQ(client.status == 0, both) << client;
    EXPECT_TRUE(both || connect(kAddress0).status == 0);
    // It would hang in rdma_destroy_id if the event that it never saw were not accounted for.
    const Outcome outcome = server.Wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
  }
}

// librdmacm drops such a request itself, so this asks for the event as a hostile program would.
TEST_P(Cm, TheBrokerRejectsARequestFromAnUnlistedPeerAndHidesItsData) {
  const HostChange address("ip address add 192.0.2.2/24 dev rd0",
                           "ip address del 192.0.2.2/24 dev rd0");
  NativeAndConfined("rdma.peers = '192.0.2.1'", [](bool confined) {
    SocketAddress address(kAddress0, 7011);
    rdma_cm_id* listener = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
    rdma_cm_id* client = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_bind_addr(client, SocketAddress("192.0.2.2", 0).get()), 0);
    ASSERT_EQ(Connect(client, address, "knock"), 0);

    std::string event(512, '\0');
    const struct {
      uint32_t command;
      uint16_t in, out;
      char* response;
    } get_event = {12, 8, 512, event.data()};
    ASSERT_EQ(write(listener->channel->fd, &get_event, sizeof get_event), sizeof get_event);
    EXPECT_EQ(event.find("knock") == std::string::npos, confined);
    if (!confined) return;
    ASSERT_TRUE(Eventually([&] { return PollNow(client->channel->fd, POLLIN) != 0; },
                           std::chrono::seconds(10)));
    EXPECT_EQ(NextEvent(client->channel), RDMA_CM_EVENT_REJECTED);
  });
}

// modify_qp is given whatever was proposed, so a right that is left in would reach the QP.
TEST_P(Cm, TheRightsThatItProposesAreCutDownToThePolicy) {
  NativeAndConfined("rdma.remote_access = 'read'", [](bool confined) {
    SocketAddress address(kAddress0, 7012);
    rdma_cm_id* listener = CreateId(rdma_create_event_channel());
    ASSERT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
    rdma_cm_id* client = CreateId(rdma_create_event_channel());
    ASSERT_EQ(Connect(client, address), 0);
    ibv_qp_attr proposal{};
    proposal.qp_state = IBV_QPS_INIT;
    int mask = 0;
    ASSERT_EQ(rdma_init_qp_attr(client, &proposal, &mask), 0);
    EXPECT_EQ((proposal.qp_access_flags & IBV_ACCESS_REMOTE_WRITE) == 0, confined);
  });
}

}  // namespace
}  // namespace rdmashim::test
