// Commands behave as they do natively, in every form and with bad input too.
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include <csignal>
#include <random>

#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/requests.h"
#include "verbs/table.h"

namespace rdmashim::test {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_GUEST_SUITE(Commands);

TEST_P(Commands, CompletionChannelsAndAsyncEventsDeliver) {
  const Outcome outcome = NativeAndConfined("", [](bool /*confined*/) {
    Loopback pair(true, true);
    pair.PostReceive();
    ibv_srq_attr attr{.max_wr = 32, .max_sge = 0, .srq_limit = 1};
    ASSERT_EQ(ibv_modify_srq(pair.srq, &attr, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), 0);
    ASSERT_EQ(ibv_req_notify_cq(pair.cq, 0), 0);
    ASSERT_EQ(pair.PostSend("hello"), 0);

    ibv_cq* cq = nullptr;
    void* context = nullptr;
    ASSERT_EQ(ibv_get_cq_event(pair.channel, &cq, &context), 0);
    EXPECT_EQ(cq, pair.cq);
    EXPECT_EQ(pair.Receive(), "hello");
    ibv_async_event event{};
    ASSERT_EQ(ibv_get_async_event(pair.context, &event), 0);
    EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);

    // A destroy waits until as many events are acknowledged as its response reports.
    ibv_ack_cq_events(cq, 1);
    ibv_ack_async_event(&event);
    EXPECT_EQ(ibv_destroy_qp(pair.sender) | ibv_destroy_qp(pair.receiver), 0);
    EXPECT_EQ(ibv_destroy_srq(pair.srq) | ibv_destroy_cq(pair.cq), 0);
  });
  EXPECT_THAT(outcome.Messages(), IsEmpty());
}

// Writes a legacy command, and returns the errno.
template <typename Body>
int WriteCommand(int fd, uint32_t number, const Body& body, size_t response_size) {
  const ib_uverbs_cmd_hdr header = {number, (sizeof header + sizeof body) / 4,
                                    static_cast<uint16_t>(response_size / 4)};
  std::array<std::byte, sizeof header + sizeof body> bytes{};
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(&bytes[sizeof header], &body, sizeof body);
  return ErrorOf(write(fd, bytes.data(), bytes.size()));
}

TEST_P(Commands, TheWrittenFormWorksAndIsVetted) {
  NativeAndConfined("rdma.remote_access = []", [](bool confined) {
    const int fd = open(kNode0, O_RDWR);
    std::array<uint32_t, 4> response{};
    const auto at = reinterpret_cast<uintptr_t>(response.data());
    ASSERT_EQ(WriteCommand(fd, IB_USER_VERBS_CMD_GET_CONTEXT, at, 8), 0);
    EXPECT_EQ(ErrorOf(fcntl(static_cast<int>(response[0]), F_GETFD)), 0) << "the async event fd";
    ASSERT_EQ(WriteCommand(fd, IB_USER_VERBS_CMD_ALLOC_PD, at, 4), 0);
    const uint32_t pd = response[0];

    ib_uverbs_reg_mr region{};
    region.response = region.start = region.hca_va = at;
    region.length = sizeof response;
    region.pd_handle = pd;
    region.access_flags = IBV_ACCESS_REMOTE_READ;
    EXPECT_EQ(WriteCommand(fd, IB_USER_VERBS_CMD_REG_MR, region, 12), confined ? EACCES : 0);
    region.access_flags = 0;
    ASSERT_EQ(WriteCommand(fd, IB_USER_VERBS_CMD_REG_MR, region, 12), 0);
    EXPECT_EQ(WriteCommand(fd, IB_USER_VERBS_CMD_DEALLOC_PD, pd, 0), EBUSY);
    EXPECT_EQ(WriteCommand(fd, IB_USER_VERBS_CMD_DEREG_MR, response[0], 0), 0);

    ib_uverbs_ex_query_device_resp device{};
    const struct {
      ib_uverbs_cmd_hdr header;
      ib_uverbs_ex_cmd_hdr extended;
      ib_uverbs_ex_query_device body;
    } query = {
        {IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE, 1, sizeof device / 8},
        {reinterpret_cast<uintptr_t>(&device), 0, 0, 0},
        {}};
    EXPECT_EQ(write(fd, &query, sizeof query), sizeof query);
    EXPECT_EQ(device.base.phys_port_cnt, 1);
    EXPECT_EQ(device.response_length, sizeof device);
  });
}

// For each legacy row: the kernel's least sizes are the table's. What rxe lacks, such as XRC, fails
// as it does natively.
TEST_P(Commands, EveryLegacyCommandAnswersAsItDoesNatively) {
  const auto ask_all = [] {
    const int fd = OpenDevice()->cmd_fd;
    for (const verbs::Command& command : verbs::AllCommands()) {
      if (command.key.family != verbs::Family::kLegacy ||
          command.feature == verbs::Feature::kRawPacket ||
          command.feature == verbs::Feature::kFlowSteering) {
        continue;
      }
      // Zeros are no QP type, and the policy refuses that before the kernel can.
      std::array<std::byte, 512> input{};
      for (const verbs::Param& param : command.params) {
        if (param.role == verbs::Role::kQpType) input[param.offset] = std::byte{IB_UVERBS_QPT_RC};
      }
      std::array<std::byte, 512> output{};
      const auto ask = [&](size_t in, size_t out) {
        auto request = verbs::Builder::Legacy(RDMA_DRIVER_RXE, command.key.id);
        request.In(UVERBS_ATTR_CORE_IN, std::span(input).first(in))
            .Add(UVERBS_ATTR_CORE_OUT, out, reinterpret_cast<uintptr_t>(output.data()));
        return ErrorOf(ioctl(fd, RDMA_VERBS_IOCTL, &request));
      };
      const bool typed = std::ranges::count(input, std::byte{0}) != std::ssize(input);
      const bool extended = (command.key.id & IB_USER_VERBS_CMD_FLAG_EXTENDED) != 0;
      const int error =
          ask(typed && extended ? input.size() : command.request_size, command.response_size);
      EXPECT_NE(error, ENOSPC) << command.name.c_str();
      std::cout << "= " << command.name.c_str() << " " << error << "\n";
      if (error == EOPNOTSUPP) continue;
      EXPECT_TRUE(command.request_size == 4 ||
                  ask(command.request_size - 1, command.response_size) == ENOSPC)
          << command.name.c_str();
      EXPECT_TRUE(command.response_size == 0 ||
                  ask(command.request_size, command.response_size - 1) == ENOSPC)
          << command.name.c_str();
    }
  };
  const Outcome native = Inside({.mode = Mode::kNative}, ask_all);
  const Outcome confined = Confined("", ask_all);
  ASSERT_THAT(native.out, HasSubstr("= open_xrcd " + std::to_string(EOPNOTSUPP)));
  EXPECT_EQ(confined.out, native.out);
}

TEST_P(Commands, BadPointersAndMalformedRequestsGetTheKernelsErrno) {
  NativeAndConfined("", [](bool /*confined*/) {
    ibv_context* context = OpenDevice();
    const int fd = context->cmd_fd;
    const auto send = [&](const void* request) {
      return ErrorOf(ioctl(fd, RDMA_VERBS_IOCTL, request));
    };
    const auto with = [&](const std::function<void(verbs::Builder&)>& spoil) {
      RegMr request;
      spoil(request.ioctl);
      return send(&request.ioctl);
    };
    void* const unmapped = At(8);
    void* const no_access = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    for (void* bad : {unmapped, no_access, At(UINT64_MAX - 4)}) {
      EXPECT_EQ(send(bad), EFAULT);
      EXPECT_EQ(ErrorOf(write(fd, bad, 16)), EFAULT);
      EXPECT_EQ(with([&](auto& b) { b.attrs[1].data = reinterpret_cast<uintptr_t>(bad); }), EFAULT);
    }
    EXPECT_EQ(with([](auto& b) { b.header.length += 8; }), EINVAL);
    EXPECT_EQ(with([](auto& b) { b.header.num_attrs = 60000; }), EINVAL);
    EXPECT_EQ(with([](auto& b) { b.header.reserved1 = 1; }), EPROTONOSUPPORT);
    EXPECT_EQ(with([](auto& b) { b.header.driver_id = RDMA_DRIVER_MLX5; }), EINVAL);
    EXPECT_EQ(with([](auto& b) { b.header.method_id = 29; }), EPROTONOSUPPORT);
    EXPECT_EQ(with([](auto& b) { b.attrs[0].data = 99; }), EOPNOTSUPP);
    EXPECT_EQ(with([](auto& b) { b.attrs[1].len = 16; }), ENOSPC);
    EXPECT_EQ(with([](auto& b) { b.Constant(UVERBS_ATTR_WRITE_CMD, 0); }), EINVAL);
    EXPECT_EQ(with([](auto& b) { b.Constant(25, 0); }), EPROTONOSUPPORT);
    EXPECT_EQ(ErrorOf(write(fd, "abc", 3)), EINVAL);
    EXPECT_EQ(ErrorOf(write(fd, "\3\0\0\0\77\0\0\0", 8)), EINVAL);

    const AllocPd good;
    EXPECT_EQ(ErrorOf(ioctl(-1, RDMA_VERBS_IOCTL, &good.ioctl)), EBADF);
    EXPECT_EQ(ErrorOf(ioctl(STDIN_FILENO, RDMA_VERBS_IOCTL, &good.ioctl)), ENOTTY);
    EXPECT_EQ(send(&good.ioctl), 0);

    const int cm = open(kCmNode, O_RDWR);
    WrittenCreateId create;
    EXPECT_EQ(ErrorOf(write(cm, unmapped, 16)), EFAULT);
    EXPECT_EQ(ErrorOf(write(cm, &create, 16)), EINVAL);
    EXPECT_EQ(ErrorOf(write(cm, &create, WrittenCreateId::kSize)), 0);
    create.response = static_cast<uint32_t*>(no_access);
    EXPECT_EQ(ErrorOf(write(cm, &create, WrittenCreateId::kSize)), EFAULT);
    create.command = 1000;
    EXPECT_EQ(ErrorOf(write(cm, &create, WrittenCreateId::kSize)), EINVAL);
  });
}

TEST_P(Commands, TheLargestPayloadFits) {
  NativeAndConfined("", [](bool /*confined*/) {
    AllocPd request;
    const std::vector<std::byte> payload(UINT16_MAX);
    request.ioctl.In(UVERBS_ATTR_UHW_IN, payload);
    EXPECT_EQ(ioctl(OpenDevice()->cmd_fd, RDMA_VERBS_IOCTL, &request.ioctl), 0);
  });
}

TEST_P(Commands, AnUnknownMethodGetsOneLine) {
  const Outcome outcome = Confined("", [] {
    const verbs::Builder unknown(RDMA_DRIVER_RXE, UVERBS_OBJECT_QP, 9);
    EXPECT_EQ(ErrorOf(ioctl(OpenDevice()->cmd_fd, RDMA_VERBS_IOCTL, &unknown)), EPROTONOSUPPORT);
  });
  EXPECT_THAT(outcome.Messages(), ElementsAre(HasSubstr("unknown object and method 0x40009")));
}

TEST_P(Commands, GarbageInTheMailboxDoesNotHurtTheBroker) {
  Confined("rdma.limits.pds = 1000", [] {
    InChild([] {
      using protocol::Op;
      RawClient client;
      client.MapSlot(0);
      const int verbs_fd = client.OpenContext(kNode0);
      const int cm_fd = client.Open(kCmNode);
      std::mt19937 random(1);
      const auto small = [&] {
        return static_cast<uint16_t>(random() % 8 == 0 ? random() : random() % 20);
      };
      for (int round = 0; round < 3000; ++round) {
        auto& bytes = client.mail().request;
        for (size_t i = 0; i < 600; ++i) {
          bytes[i] = static_cast<std::byte>(random() % 4 == 0 ? random() : 0);
        }
        client.mail().request_bytes = random() % 4 == 0 ? random() : 600;
        if (round % 3 == 0) {
          const std::array<uint16_t, 4> header = {static_cast<uint16_t>(random() % 25), 0, small(),
                                                  small()};
          std::memcpy(bytes.data(), header.data(), sizeof header);
          client.Call(Op::kCm, cm_fd);
          continue;
        }
        const verbs::Command& row = verbs::AllCommands()[random() % verbs::AllCommands().size()];
        verbs::Builder request(RDMA_DRIVER_RXE, row.key.id >> 16, row.key.id & 0xffff);
        if (row.key.family == verbs::Family::kLegacy) {
          request = verbs::Builder::Legacy(RDMA_DRIVER_RXE, row.key.id);
          request.Add(UVERBS_ATTR_CORE_IN, row.request_size, 0).Add(UVERBS_ATTR_CORE_OUT, 256, 8);
        }
        for (size_t i = random() % 3; i > 0; --i) request.Add(small(), small(), small());
        std::memcpy(bytes.data(), &request, request.header.length);
        client.Call(round % 3 == 1 ? Op::kVerbs : Op::kSealed, verbs_fd,
                    protocol::TailAddress(0) - 24 - 16 * (random() % 5));
      }
      for (int op = 0; op < 256; ++op) {
        if (static_cast<Op>(op) == Op::kAwaitEvent) continue;  // it would wait
        client.slot = static_cast<uint8_t>(random() % 40);
        client.Call(static_cast<Op>(op), static_cast<int>(small()), random());
      }
    });
    EXPECT_EQ(Loopback().RoundTrip("still here"), "still here");
  });
}

TEST_P(Commands, TraceShowsEachCommandDecoded) {
  const Outcome outcome =
      Inside({.policy = "rdma.remote_access = []", .env = {"RDMASHIM_LOG=trace"}}, [] {
        Loopback pair;
        EXPECT_EQ(pair.RoundTrip("one") + pair.RoundTrip("two"), "onetwo");
        ibv_reg_mr(pair.pd, pair.inbox.data(), 10, IBV_ACCESS_REMOTE_READ);
        EXPECT_EQ(rdma_bind_addr(CreateId(rdma_create_event_channel()),
                                 SocketAddress(kAddress0, 7001).get()),
                  0);
      });
  const std::vector<std::string> lines = outcome.Messages();
  EXPECT_THAT(lines, Contains(ContainsRegex(R"(\[[0-9]+\] fd 3 alloc_pd\(\) = 0)")));
  EXPECT_THAT(lines, Contains(HasSubstr("QP_CREATE(qp_type=rc, ")).Times(2));
  EXPECT_THAT(lines, Contains(HasSubstr("rtr, dest={port=1 dlid=0 sl=0 dgid=192.0.2.1 ")).Times(2));
  EXPECT_THAT(lines, Contains(HasSubstr("post_send(")).Times(2));
  EXPECT_THAT(lines,
              Contains(HasSubstr("length=10, access_flags=remote_read) = -1 (Permission denied)")));
  EXPECT_THAT(lines, Contains(HasSubstr("cm_bind(addr=192.0.2.1:7001")));
}

RDMASHIM_GUEST_SUITE(Doorbell);

TEST_P(Doorbell, PostsNeedNoRoundTripAndNoneIsLost) {
  Confined("", [] {
    Loopback pair;
    ASSERT_EQ(pair.RoundTrip("first"), "first");
    ASSERT_EQ(pair.RoundTrip("second"), "second");
    // A round trip to a stopped broker would never return.
    const std::string broker = std::to_string(OwnBroker());
    StopOwnBroker();
    ASSERT_TRUE(Eventually(
        [&] { return ReadFile("/proc/" + broker + "/stat").find(") T ") != std::string::npos; }));
    for (int i = 0; i < 50; ++i) {
      pair.PostReceive();
      EXPECT_EQ(pair.PostSend("queued"), 0);
    }
    kill(OwnBroker(), SIGCONT);
    for (int i = 0; i < 50; ++i) ASSERT_EQ(pair.Receive(), "queued") << i;
  });
}

TEST_P(Doorbell, APostOnAQueuePairThatWasResetFails) {
  NativeAndConfined("", [](bool /*confined*/) {
    Loopback pair;
    ASSERT_EQ(pair.RoundTrip("a") + pair.RoundTrip("b") + pair.RoundTrip("c"), "abc");
    ibv_qp_attr reset{};
    ASSERT_EQ(ibv_modify_qp(pair.sender, &reset, IBV_QP_STATE), 0);
    EXPECT_EQ(pair.PostSend("d"), EINVAL);
  });
}

TEST_P(Doorbell, PostsFailOnceTheBrokerIsDead) {
  Confined("", [] {
    Loopback pair;
    ASSERT_EQ(pair.RoundTrip("a") + pair.RoundTrip("b"), "ab");
    kill(OwnBroker(), SIGKILL);
    EXPECT_TRUE(
        Eventually([&] { return pair.PostSend("c") == EIO; }, std::chrono::milliseconds(500)));
  });
}

}  // namespace
}  // namespace rdmashim::test
