// The path rules hold on every road, and features stay off on theirs.
#include <arpa/inet.h>
#include <infiniband/sa.h>
#include <sys/ioctl.h>

#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/requests.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_GUEST_SUITE(Paths);
RDMASHIM_ROOT_SUITE(RootPaths);

// Moves a new QP to RTR, in the plain or the extended form, and returns the errno.
int Route(Loopback& pair, bool extended, const std::function<void(ib_uverbs_modify_qp&)>& change) {
  ibv_qp* qp = CreateQp(pair.pd, pair.cq);
  EXPECT_EQ(MoveToInit(qp), 0);
  ib_uverbs_modify_qp command{};
  command.qp_handle = qp->handle;
  command.qp_state = IBV_QPS_RTR;
  command.path_mtu = IBV_MTU_1024;
  command.attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  inet_pton(AF_INET6, "::ffff:192.0.2.1", command.dest.dgid);
  command.dest.is_global = command.dest.port_num = command.dest.hop_limit = command.alt_port_num =
      1;
  command.dest.sgid_index = kIpv4GidIndex;
  command.alt_dest = command.dest;
  change(command);
  ib_uverbs_ex_modify_qp_resp response{};
  auto request =
      verbs::Builder::Legacy(RDMA_DRIVER_RXE, (extended ? IB_USER_VERBS_CMD_FLAG_EXTENDED : 0) |
                                                  IB_USER_VERBS_CMD_MODIFY_QP);
  request.In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command)).Out(UVERBS_ATTR_CORE_OUT, response);
  return ErrorOf(ioctl(pair.context->cmd_fd, RDMA_VERBS_IOCTL, &request));
}

constexpr const char* kPathPolicy = R"([rdma]
qp_types = ["rc", "ud"]
peers = ["192.0.2.1", "239.1.1.1", "lid:0-100"]
sources = "192.0.2.1"
traffic_classes = 0
service_levels = 0
pkeys = 0xffff)";

TEST_P(Paths, HoldForThePrimaryAndTheAlternatePathInBothForms) {
  NativeAndConfined(kPathPolicy, [](bool confined) {
    Loopback pair;
    const std::vector<std::function<void(ib_uverbs_qp_dest&)>> spoilers = {
        [](auto& dest) { dest.dgid[15] = 9; },  // on Ethernet, a listed LID does not make up for it
        [](auto& dest) { dest.traffic_class = 1; },
        [](auto& dest) { dest.sl = 1; },
    };
    for (const bool extended : {false, true}) {
      EXPECT_EQ(Route(pair, extended, [](auto& /*command*/) {}), 0);
      for (const auto& spoil : spoilers) {
        EXPECT_EQ(Route(pair, extended, [&](auto& command) { spoil(command.dest); }),
                  confined ? EACCES : 0);
        EXPECT_EQ(Route(pair, extended, [&](auto& command) { spoil(command.alt_dest); }), 0)
            << "not in the mask";
        // The kernel takes no alternate path on RoCE, so natively this gets as far as its EINVAL.
        EXPECT_EQ(Route(pair, extended,
                        [&](auto& command) {
                          command.attr_mask |= IBV_QP_ALT_PATH;
                          spoil(command.alt_dest);
                        }),
                  confined ? EACCES : EINVAL);
      }
      const auto alternate_pkey = [](uint16_t index) {
        return [=](auto& command) {
          command.attr_mask |= IBV_QP_ALT_PATH;
          command.alt_pkey_index = index;
        };
      };
      EXPECT_EQ(Route(pair, extended, alternate_pkey(0)), EINVAL);
      EXPECT_EQ(Route(pair, extended, alternate_pkey(1)), confined ? EACCES : EINVAL);
    }
  });
}

TEST_P(Paths, HoldForAddressHandlesAndMulticast) {
  NativeAndConfined(kPathPolicy, [](bool confined) {
    Loopback pair;
    const int refused = confined ? EACCES : 0;
    const auto handle = [&](ibv_ah_attr path) { return ErrorOf(ibv_create_ah(pair.pd, &path)); };
    EXPECT_EQ(handle(PathTo(kAddress0)), 0);
    EXPECT_EQ(handle(PathTo("192.0.2.9")), refused);

    ibv_qp* qp = CreateQp(pair.pd, pair.cq, IBV_QPT_UD);
    const auto attach = [&](const char* group) {
      const ibv_ah_attr path = PathTo(group);
      return ibv_attach_mcast(qp, &path.grh.dgid, 0);
    };
    EXPECT_EQ(attach("239.1.1.1"), 0);
    EXPECT_EQ(attach("239.1.1.2"), refused);

    rdma_cm_id* id = CreateId(rdma_create_event_channel(), RDMA_PS_UDP);
    ASSERT_EQ(rdma_bind_addr(id, SocketAddress(kAddress0, 0).get()), 0);
    EXPECT_EQ(ErrorOf(rdma_join_multicast(id, SocketAddress("239.1.1.1", 0).get(), nullptr)), 0);
    EXPECT_EQ(ErrorOf(rdma_join_multicast(id, SocketAddress("239.1.1.2", 0).get(), nullptr)),
              refused);
  });
}

// Natively both ends use the link-local GID at index 0.
int RouteOverIpv6(Loopback& pair, const ibv_gid& gid) {
  return Route(pair, false, [&](ib_uverbs_modify_qp& command) {
    std::memcpy(command.dest.dgid, gid.raw, sizeof gid);
    command.dest.sgid_index = 0;
    command.dest_qp_num = pair.receiver->qp_num;
  });
}

ibv_gid SysfsGid(const std::string& device) {
  std::string text = ReadFile("/sys/class/infiniband/" + device + "/ports/1/gids/0");
  text.pop_back();
  ibv_gid gid{};
  inet_pton(AF_INET6, text.c_str(), &gid);
  return gid;
}

TEST_P(Paths, PeersMayBeIpv6OrSelf) {
  const auto expect = [&](const std::string& policy, int ipv6, int other_device) {
    Confined(policy, [&] {
      Loopback pair;
      EXPECT_EQ(RouteOverIpv6(pair, SysfsGid("rxe0")), ipv6);
      ibv_qp* qp = CreateQp(pair.pd, pair.cq);
      MoveToInit(qp);
      uint32_t far_qp = 1;
      if (DeviceNames().size() > 1) {
        ibv_pd* pd = ibv_alloc_pd(OpenDevice("rxe1"));
        far_qp = CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0))->qp_num;
      }
      EXPECT_EQ(MoveToRtr(qp, far_qp, kAddress1) == EACCES, other_device == EACCES);
      EXPECT_EQ(MoveToRtr(CreateQp(pair.pd, pair.cq), 1, "192.0.2.9"), EACCES);
      rdma_cm_id* id = CreateId(rdma_create_event_channel());
      EXPECT_EQ(ErrorOf(rdma_resolve_addr(id, nullptr, SocketAddress(kAddress1, 1).get(), 1000)),
                other_device);
    });
  };
  expect("rdma.peers = ['192.0.2.1', 'fe80::/64']", 0, EACCES);
  expect("rdma.peers = ['192.0.2.1', 'fd00::/8']", EACCES, EACCES);
  expect("rdma.peers = 'self'", 0, 0);
  expect("rdma.peers = 'self'\nrdma.devices = 'rxe0'", 0, EACCES);
}

// No InfiniBand device is at hand. So this is a stand-in: rxe's port, with files mounted over its
// link layer and LID. It shows the verdicts, and no packet goes by LID.
TEST_P(RootPaths, OnInfiniBandPeersGoByLid) {
  const HostChange port(
      "cd /sys/class/infiniband/rxe0/ports/1; echo InfiniBand >/run/layer; echo 0x20 >/run/lid;"
      "mount --bind /run/layer link_layer; mount --bind /run/lid lid",
      "cd /sys/class/infiniband/rxe0/ports/1; umount link_layer lid");
  Confined("rdma.qp_types = 'ud'\nrdma.peers = ['lid:1-8', 'self', '10.0.0.0/8']", [] {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    const auto refused = [&](uint16_t lid, const char* address) {
      Invoked<ib_uverbs_create_ah, ib_uverbs_create_ah_resp, IB_USER_VERBS_CMD_CREATE_AH> request;
      request.command.pd_handle = pd->handle;
      request.command.attr.port_num = 1;
      request.command.attr.dlid = lid;
      request.command.attr.is_global = address != nullptr;
      if (address != nullptr) inet_pton(AF_INET6, address, request.command.attr.grh.dgid);
      return ErrorOf(ioctl(pd->context->cmd_fd, RDMA_VERBS_IOCTL, &request.ioctl)) == EACCES;
    };
    EXPECT_FALSE(refused(8, nullptr));
    EXPECT_FALSE(refused(0x20, nullptr)) << "self";
    EXPECT_TRUE(refused(9, nullptr));
    EXPECT_TRUE(refused(9, "::ffff:10.0.0.1")) << "a listed GID does not make up for the LID";
    EXPECT_FALSE(refused(8, "fe80::99")) << "in the port's own subnet the LID decides";
    EXPECT_TRUE(refused(8, "fd00::99")) << "a router goes by the GID";
  });
}

// On InfiniBand it would go by a LID that no rule had seen.
TEST_P(RootPaths, APortWhoseLinkLayerCannotBeReadNeedsBothLidAndGid) {
  const HostChange port("mount --bind /dev/null /sys/class/infiniband/rxe0/ports/1/link_layer",
                        "umount /sys/class/infiniband/rxe0/ports/1/link_layer");
  for (const std::string peers : {"'192.0.2.1'", "'lid:1'", "['192.0.2.1', 'lid:1']"}) {
    Confined("rdma.qp_types = 'ud'\nrdma.peers = " + peers, [&] {
      ibv_pd* pd = ibv_alloc_pd(OpenDevice());
      Invoked<ib_uverbs_create_ah, ib_uverbs_create_ah_resp, IB_USER_VERBS_CMD_CREATE_AH> request;
      request.command.pd_handle = pd->handle;
      request.command.attr.port_num = request.command.attr.dlid = request.command.attr.is_global =
          1;
      inet_pton(AF_INET6, "::ffff:192.0.2.1", request.command.attr.grh.dgid);
      EXPECT_EQ(ErrorOf(ioctl(pd->context->cmd_fd, RDMA_VERBS_IOCTL, &request.ioctl)) == EACCES,
                !peers.starts_with("["));
    });
  }
}

TEST_P(Paths, OtherSourcesReadAsEmptySlotsAndCannotBeUsed) {
  NativeAndConfined("rdma.sources = '192.0.2.0/24'", [](bool confined) {
    Loopback pair;
    ibv_gid_entry entry{};
    EXPECT_EQ(ibv_query_gid_ex(pair.context, 1, 0, &entry, 0), confined ? ENODATA : 0);
    EXPECT_EQ(entry.gid.global.interface_id == 0, confined);
    EXPECT_EQ(ibv_query_gid_ex(pair.context, 1, 1, &entry, 0), 0);
    std::array<ibv_gid_entry, 8> table{};
    ASSERT_EQ(ibv_query_gid_table(pair.context, table.data(), table.size(), 0), confined ? 1 : 2);
    EXPECT_EQ(table[0].gid_index, confined ? 1 : 0);
    EXPECT_EQ(RouteOverIpv6(pair, SysfsGid("rxe0")), confined ? EACCES : 0);
    rdma_cm_id* id = CreateId(rdma_create_event_channel());
    EXPECT_EQ(ErrorOf(rdma_bind_addr(id, SocketAddress(kAddress1, 0).get())),
              confined ? EACCES : 0);
  });
}

TEST_P(Paths, HoldForRdmaCmOptions) {
  NativeAndConfined(kPathPolicy, [](bool confined) {
    const auto resolved = [] {
      rdma_cm_id* id = CreateId(rdma_create_event_channel());
      EXPECT_EQ(rdma_resolve_addr(id, nullptr, SocketAddress(kAddress0, 1).get(), 1000), 0);
      EXPECT_EQ(NextEvent(id->channel), RDMA_CM_EVENT_ADDR_RESOLVED);
      return id;
    };
    for (uint8_t tos : {0, 8}) {
      EXPECT_EQ(ErrorOf(rdma_set_option(resolved(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1)),
                confined && tos != 0 ? EACCES : 0);
    }
    const auto reroute = [&](const std::function<void(ibv_path_record&)>& change) {
      ibv_path_data data{};
      data.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
      data.path.sgid = data.path.dgid = PathTo(kAddress0).grh.dgid;
      data.path.pkey = 0xffff;
      change(data.path);
      return ErrorOf(
          rdma_set_option(resolved(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof data));
    };
    const int refused = confined ? EACCES : 0;
    EXPECT_EQ(reroute([](auto& /*path*/) {}), 0);
    EXPECT_EQ(reroute([](auto& path) { path.dgid.raw[15] = 9; }), refused);
    EXPECT_EQ(reroute([](auto& path) { path.sgid.raw[15] = 9; }), refused);
    EXPECT_EQ(reroute([](auto& path) { path.tclass = 1; }), refused);
    EXPECT_EQ(reroute([](auto& path) { path.qosclass_sl = htons(2); }), refused);
    EXPECT_EQ(reroute([](auto& path) { path.pkey = htons(0x8001); }), refused);
  });
}

TEST_P(Paths, AConnectionFromAnUnlistedPeerIsTurnedAway) {
  const HostChange address("ip address add 192.0.2.2/24 dev rd0",
                           "ip address del 192.0.2.2/24 dev rd0");
  const uint16_t port = FreshPort();
  const Words rping = {"rping", "-p", std::to_string(port), "-C", "2", "-a", kAddress0};
  const auto connect_from = [&](const char* source) {
    return Execute({.argv = Join(rping, {"-c", "-I", source}), .mode = Mode::kNative}).status == 0;
  };
  for (const bool both : {true, false}) {
    Child server({.argv = Join(rping, {"-s"}),
                  .user = GetParam(),
                  .policy = both ? "rdma.peers = '192.0.2.0/24'" : "rdma.peers = '192.0.2.1'"});
    ASSERT_TRUE(Eventually([&] { return IsListening(port); }));
    EXPECT_EQ(connect_from("192.0.2.2"), both);
    EXPECT_TRUE(both || connect_from(kAddress0));
    const Outcome outcome = server.Wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
    if (both) continue;
    EXPECT_THAT(outcome.Messages(),
                ElementsAre(testing::ContainsRegex("refused cm_connect_request.*peer=192.0.2.2:")));
  }
}

// A stand-in for iWARP hardware: rxe, with a file mounted over its node type. The QPs, their owners
// and the kernel's netlink answers are real.
HostChange PretendIwarp() {
  return {"echo '4: RNIC' >/run/type; mount --bind /run/type /sys/class/infiniband/rxe0/node_type",
          "umount /sys/class/infiniband/rxe0/node_type"};
}

TEST_P(RootPaths, OnIwarpAnIdWithNoTypeOfServiceIsInClassZero) {
  const HostChange type = PretendIwarp();
  NativeAndConfined("rdma.traffic_classes = 8", [](bool confined) {
    for (const bool classed : {true, false}) {
      rdma_cm_id* id = CreateId(rdma_create_event_channel());
      uint8_t tos = 8;
      EXPECT_TRUE(!classed ||
                  rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1) == 0);
      ASSERT_EQ(rdma_bind_addr(id, SocketAddress(kAddress0, 7010).get()), 0);
      EXPECT_EQ(ErrorOf(rdma_listen(id, 1)), confined && !classed ? EACCES : 0);
      rdma_destroy_event_channel(id->channel);  // the next id gets the same number
    }
  });
}

TEST_P(RootPaths, OnIwarpOnlyTheSandboxsOwnQpCanBeConnected) {
  const HostChange type = PretendIwarp();
  std::string theirs;
  if (IsOuter()) theirs = "THEIR_QP=" + std::to_string(Loopback().sender->qp_num);
  const Outcome outcome =
      NativeAndConfined("",
                        [](bool confined) {
                          const auto connect = [](uint32_t number) {
                            return Connect(CreateId(rdma_create_event_channel()),
                                           SocketAddress(kAddress0, 7009), "", number);
                          };
                          EXPECT_EQ(connect(Loopback().sender->qp_num), 0);
                          EXPECT_EQ(connect(static_cast<uint32_t>(std::stoul(getenv("THEIR_QP")))),
                                    confined ? EACCES : 0);
                        },
                        {.env = {theirs}});
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("connect one of the program's own")));
}

TEST_P(Paths, APathRuleTurnsUdOff) {
  const Outcome outcome = NativeAndConfined("rdma.peers = 'self'", [](bool confined) {
    Loopback pair;
    EXPECT_EQ(ErrorOf(CreateQp(pair.pd, pair.cq, IBV_QPT_UD)), confined ? EOPNOTSUPP : 0);
  });
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("name them in rdma.qp_types")));
}

// rxe has neither feature. Allowed, the request gets the kernel's own answer, and no line.
TEST_P(Paths, UnvettedDevxAndFlowSteeringAreOffUnlessTurnedOn) {
  const auto ask = [](bool on) {
    const int fd = OpenDevice()->cmd_fd;
    const std::array<char, 16> firmware_command = {5};
    verbs::Builder devx(RDMA_DRIVER_MLX5, verbs::kVendor, verbs::kVendor);
    devx.In(verbs::kVendor, verbs::BytesOf(firmware_command));
    EXPECT_EQ(ErrorOf(ioctl(fd, RDMA_VERBS_IOCTL, &devx)), on ? EINVAL : EOPNOTSUPP);
    const Invoked<ib_uverbs_create_flow, ib_uverbs_create_flow_resp,
                  IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_FLOW>
        flow;
    EXPECT_EQ(ErrorOf(ioctl(fd, RDMA_VERBS_IOCTL, &flow.ioctl)), EOPNOTSUPP);
  };
  const Log log;
  EXPECT_THAT(
      Confined(log.Keys() + "rdma = {devx = true, flow_steering = true}", [&] { ask(true); })
          .Messages(),
      IsEmpty());
  for (const std::string& audit : {std::string(), log.Keys()}) {
    EXPECT_THAT(
        Confined(audit, [&] { ask(false); }).Messages(),
        ElementsAre(HasSubstr("rdma.devx is \"vetted\""), HasSubstr("rdma.flow_steering is off")));
  }
  const std::vector<Json> records = log.Read();
  ASSERT_EQ(records.size(), 2);
  EXPECT_EQ(records[0]["rule"], "rdma.devx");
  EXPECT_EQ(records[1]["rule"], "rdma.flow_steering");
}

TEST_P(RootPaths, AJobWithNoPolicyGetsNoMoreThanTheDefaultFromTheCeiling) {
  std::optional<SiteFile> ceiling;
  if (IsOuter()) ceiling.emplace("policy.toml", "rdma.flow_steering = true");
  const auto ask = [] {
    const Invoked<ib_uverbs_create_flow, ib_uverbs_create_flow_resp,
                  IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_FLOW>
        flow;
    ioctl(OpenDevice()->cmd_fd, RDMA_VERBS_IOCTL, &flow.ioctl);
  };
  const Outcome asking = Confined("rdma.flow_steering = true", ask);
  const Outcome silent = Inside({}, ask);
  EXPECT_THAT(asking.Messages(), IsEmpty());
  EXPECT_THAT(silent.Messages(), ElementsAre(HasSubstr("rdma.flow_steering is off")));
}

}  // namespace
}  // namespace rdmashim::test
