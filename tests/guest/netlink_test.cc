// RDMA netlink inside a sandbox.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <linux/io_uring.h>
#include <sys/socket.h>

#include "host/netlink.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using host::Attributes;
using host::Message;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

RDMASHIM_GUEST_SUITE(Netlink);
RDMASHIM_ROOT_SUITE(RootNetlink);

constexpr const char* kOnlyRxe1 = "rdma.devices = 'rxe1'\n";

// By system calls alone, as a static program would. High bits in an int must not fool the filter.
std::string RawAsk(unsigned command, uint16_t flags, const Attributes& attributes = {}) {
  const UniqueFd link(
      syscall(SYS_socket, AF_NETLINK | 1L << 32, SOCK_RAW, NETLINK_RDMA | 1L << 32));
  const uint16_t all = flags | NLM_F_REQUEST | NLM_F_ACK;
  const std::string request =
      Message{{0, host::NldevType(command), all, 7, 0}, attributes.Bytes()}.Bytes();
  EXPECT_GT(syscall(SYS_write, link.get(), request.data(), request.size()), 0);
  std::string text;
  for (std::array<char, 8192> buffer{};;) {
    const long size = syscall(SYS_read, link.get(), buffer.data(), buffer.size());
    if (size <= 0) return "no answer";
    for (const Message& reply : Message::Parse({buffer.data(), static_cast<size_t>(size)})) {
      EXPECT_EQ(reply.header.nlmsg_seq, 7);
      if (reply.header.nlmsg_type < NLMSG_MIN_TYPE) {
        return text + "error " + std::to_string(-*reinterpret_cast<const int*>(reply.body.data()));
      }
      const Attributes body = Attributes::Parse(reply.body);
      text += body.Text(RDMA_NLDEV_ATTR_DEV_NAME) + body.Text(RDMA_NLDEV_ATTR_CHARDEV_NAME) + " ";
    }
  }
}

Attributes Chardev(const std::string& type, Attributes attributes = {}) {
  attributes.items.push_back({RDMA_NLDEV_ATTR_CHARDEV_TYPE, type + '\0'});
  return attributes;
}

Attributes Device(uint32_t index) { return Attributes().Add(RDMA_NLDEV_ATTR_DEV_INDEX, index); }

TEST_P(Netlink, ARawSocketShowsOnlyTheGrantedDevice) {
  NativeAndConfined(kOnlyRxe1, [](bool confined) {
    EXPECT_EQ(RawAsk(RDMA_NLDEV_CMD_GET, NLM_F_DUMP),
              confined ? "rxe1 error 0" : "rxe0 rxe1 error 0");
    EXPECT_EQ(RawAsk(RDMA_NLDEV_CMD_GET_CHARDEV, 0, Chardev("uverbs", Device(1))),
              "uverbs1 error 0");
    EXPECT_EQ(RawAsk(RDMA_NLDEV_CMD_GET_CHARDEV, 0, Chardev("rdma_cm")), "rdma_cm error 0");
    for (const auto& [command, flags] :
         std::to_array<std::pair<unsigned, uint16_t>>({{RDMA_NLDEV_CMD_GET, 0},
                                                       {RDMA_NLDEV_CMD_GET_CHARDEV, 0},
                                                       {RDMA_NLDEV_CMD_RES_GET, 0},
                                                       {RDMA_NLDEV_CMD_PORT_GET, NLM_F_DUMP},
                                                       {RDMA_NLDEV_CMD_RES_QP_GET, NLM_F_DUMP}})) {
      const std::string absent = RawAsk(command, flags, Chardev("uverbs", Device(999)));
      EXPECT_EQ(RawAsk(command, flags, Chardev("uverbs", Device(0))) == absent, confined)
          << command;
      // The kernel heeds the last of two.
      const Attributes both = Chardev("uverbs", Device(1).Add(RDMA_NLDEV_ATTR_DEV_INDEX, 0));
      EXPECT_EQ(RawAsk(command, flags, both) == absent, confined) << command;
    }
  });
}

TEST_P(Netlink, AGrantedDevicesAnswersAreTheKernels) {
  const Words words = {"sh", "-ec", "rdma -d dev show rxe1; rdma -d link show rxe1/1; rdma system"};
  const Outcome native = Execute({.argv = words, .mode = Mode::kNative, .user = GetParam()});
  EXPECT_THAT(native.out, AllOf(HasSubstr("1: rxe1"), HasSubstr("copy-on-fork on")));
  EXPECT_EQ(Execute({.argv = words, .user = GetParam(), .policy = kOnlyRxe1}).out, native.out);
  NativeAndConfined(kOnlyRxe1, [](bool /*confined*/) {
    EXPECT_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
    EXPECT_EQ(ibv_get_device_index(OpenDevice("rxe1")->device), 1);
  });
}

TEST_P(Netlink, TheSocketLooksLikeOne) {
  NativeAndConfined("", [](bool /*confined*/) {
    const int link = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
    sockaddr_nl address = {AF_NETLINK, 0, 0, 0};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    const int on = 1;
    EXPECT_EQ(bind(link, generic, size), 0);
    EXPECT_EQ(connect(link, generic, size), 0);
    EXPECT_EQ(setsockopt(link, SOL_NETLINK, NETLINK_CAP_ACK, &on, sizeof on), 0);
    nlmsghdr header = {sizeof header, host::NldevType(RDMA_NLDEV_CMD_SYS_GET), NLM_F_REQUEST, 1, 0};
    EXPECT_EQ(sendto(link, &header, sizeof header, 0, generic, size), sizeof header);
    EXPECT_GT(recvfrom(link, &header, sizeof header, MSG_TRUNC, generic, &size), sizeof header);
    EXPECT_TRUE(address.nl_family == AF_NETLINK && address.nl_pid == 0 && address.nl_groups == 0);
    EXPECT_EQ(getsockname(link, generic, &size), 0);
    EXPECT_TRUE(address.nl_family == AF_NETLINK && address.nl_pid == header.nlmsg_pid);
    EXPECT_EQ(ErrorOf(socket(AF_NETLINK, SOCK_STREAM, NETLINK_RDMA)), ESOCKTNOSUPPORT);
    EXPECT_EQ(ErrorOf(bind(socket(AF_UNIX, SOCK_SEQPACKET, 0), generic, size)), EINVAL);
  });
}

TEST_P(Netlink, OtherTenantsObjectsNeverShow) {
  std::optional<Child> tenant;
  if (IsOuter()) {
    tenant.emplace(Launch{.argv = {"ibv_rc_pingpong", "-d", "rxe0", "-g", "1", "-p", "18999"}});
    ASSERT_TRUE(Eventually([] { return IsListening(18999); }));
    setenv("THEIR_QP", Shell("rdma resource show qp | awk '/pingpong/ {print $4}'").c_str(), 1);
  }
  NativeAndConfined("", [](bool confined) {
    const Loopback own;
    const std::string listed = Shell("for k in qp cq mr pd ctx; do rdma resource show $k; done");
    EXPECT_THAT(listed, HasSubstr("lqpn " + std::to_string(own.sender->qp_num)));
    EXPECT_EQ(listed.find("ibv_rc_pingpong") == std::string::npos, confined) << listed;
    EXPECT_EQ(listed.find("ib_core") == std::string::npos, confined) << listed;
    EXPECT_THAT(Shell("rdma resource show rxe0"),
                HasSubstr(confined ? "pd 1 cq 1 qp 2 cm_id 0 mr 1 ctx 1" : "qp 4"));
    const auto ask_for = [](uint32_t qp) {
      return RawAsk(RDMA_NLDEV_CMD_RES_QP_GET, 0,
                    Device(0).Add(RDMA_NLDEV_ATTR_PORT_INDEX, 1).Add(RDMA_NLDEV_ATTR_RES_LQPN, qp));
    };
    EXPECT_EQ(ask_for(own.sender->qp_num), "rxe0 error 0");
    EXPECT_EQ(ask_for(std::stoul(getenv("THEIR_QP"))), confined ? "error 2" : "rxe0 error 0");
  });
}

TEST_P(RootNetlink, ChangesAreRefused) {
  const HostChange link("ip link add rd2 type dummy", "ip link del rd2");
  for (const auto& [change, undo] : std::to_array<std::pair<const char*, const char*>>(
           {{"rdma dev set rxe1 name x", "rdma dev set x name rxe1"},
            {"rdma link add x type rxe netdev rd2", "rdma link del x"}})) {
    const Outcome refused = Execute({.argv = {"sh", "-c", change}});
    EXPECT_NE(refused.status, 0);
    EXPECT_THAT(refused.Messages(), ElementsAre(HasSubstr("refused netlink(command=NLDEV_")));
    EXPECT_THAT(Shell("rdma dev"), Not(HasSubstr(" x:")));
    Shell(std::string(change) + "; " + undo);
  }
}

TEST_P(Netlink, NoOtherRouteGivesARealSocket) {
  const Launch inheriting = {
      .before_exec = [] { dup2(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), 50); }};
  const auto ring = [] {
    io_uring_params params{};
    return ErrorOf(syscall(SYS_io_uring_setup, 1, &params));
  };
  NativeAndConfined(
      "",
      [&](bool confined) {
        EXPECT_EQ(ErrorOf(fcntl(50, F_GETFD)), confined ? EBADF : 0);
        EXPECT_EQ(ring(), confined ? ENOSYS : 0);
      },
      inheriting);
  Confined("accept = 'netlink_view'", [&] { EXPECT_EQ(ring(), 0); });
}

TEST_P(RootNetlink, SocketsAreLimitedAndComeBack) {
  Confined("", [] {
    std::vector<UniqueFd> links;
    while (links.emplace_back(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)) && links.size() < 1000) {
    }
    EXPECT_EQ(errno, ENOBUFS);
    EXPECT_EQ(links.size(), 257);
    links.clear();
    EXPECT_TRUE(UniqueFd(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)));
  });
}

TEST_P(RootNetlink, ARegionsKeysAreLeftOut) {
  NativeAndConfined("", [](bool confined) {
    const Loopback own;
    const std::string listed = Shell("rdma resource show mr");
    EXPECT_THAT(listed, HasSubstr("mrlen 64"));
    EXPECT_EQ(listed.find("key") == std::string::npos, confined) << listed;
  });
}

}  // namespace
}  // namespace rdmashim::test
