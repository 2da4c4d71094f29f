// The parts of rdma_cm that the stock programs leave out, and its one node for every device.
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
  EXPECT_THAT(outcome.Messages(), Contains(HasSubstr("rdma.devices does not have \"rxe1\"")));
}

TEST_P(Cm, AWildcardListenerHearsOnlyGrantedDevices) {
  const uint16_t port = FreshPort();
  const Words rping = {"rping", "-p", std::to_string(port), "-C", "2", "-V"};
  const auto connect = [&](const char* address) {
    return Execute({.argv = Join(rping, {"-c", "-a", address}), .mode = Mode::kNative}).status;
  };
  for (const bool both : {true, false}) {
    Child server({.argv = Join(rping, {"-s", "-a", "0.0.0.0"}),
                  .user = GetParam(),
                  .policy = both ? "" : "rdma.devices = ['rxe0']"});
    ASSERT_TRUE(Eventually([&] { return IsListening(port); }));
    EXPECT_EQ(connect(kAddress1) == 0, both);
    EXPECT_TRUE(both || connect(kAddress0) == 0);
    // It would hang in rdma_destroy_id if the event that it never saw were not accounted for.
    const Outcome outcome = server.Wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
  }
}

}  // namespace
}  // namespace rdmashim::test
