// What the shim answers without a trip to the broker: that it does, and that no answer is stale.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/poll_now.h"
#include "tests/guest/bare_context.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"
#include "verbs/builder.h"

namespace rdmashim::test {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;

// By the trace, which has a line for each command.
size_t TripsIn(const Outcome& outcome, const std::string& command) {
  return std::ranges::count_if(outcome.Messages(), [&](const std::string& line) {
    return line.find(" " + command + "(") != std::string::npos && !line.ends_with("[0 trips]");
  });
}

// Each slot's answer or error.
std::vector<std::string> ScanGids(ibv_context* context, int slots = 8) {
  std::vector<std::string> answers;
  for (int index = 0; index < slots; ++index) {
    ibv_gid_entry entry{};
    const int error = ibv_query_gid_ex(context, 1, index, &entry, 0);
    std::array<char, INET6_ADDRSTRLEN> text{};
    inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
    answers.push_back(error != 0
                          ? strerror(error)
                          : absl::StrCat(text.data(), " ", entry.gid_index, " ", entry.port_num,
                                         " ", entry.gid_type, " ", entry.ndev_ifindex));
  }
  return answers;
}

bool ShowsGid(ibv_context* context, const std::string& address) {
  return std::ranges::any_of(ScanGids(context), [&](const std::string& answer) {
    return answer.starts_with("::ffff:" + address + " ");
  });
}

RDMASHIM_USER_SUITE(Trips);
RDMASHIM_ROOT_SUITE(RootTrips);
constexpr const char* kTraced = "RDMASHIM_LOG=trace";

TEST_P(Trips, AScanOfTheGidTableTakesOneAndGivesWhatTheKernelWould) {
  const auto scan = [] {
    ibv_context* context = OpenDevice();
    ibv_gid_entry entry{};
    for (const std::string& answer : ScanGids(context)) printf("gid %s\n", answer.c_str());
    for (const int index : {1023, 1024, -1})
      printf("gid %d\n", ibv_query_gid_ex(context, 1, index, &entry, 0));
    printf("gid %d\n", ibv_query_gid_ex(context, 2, 0, &entry, 0));
  };
  const auto answers = [](const Outcome& outcome) {
    return outcome.out.substr(0, outcome.out.find('\n', outcome.out.rfind("gid ")))
        .substr(outcome.out.find("gid "));
  };
  const Outcome native = Inside({.mode = Mode::kNative}, scan);
  const Outcome cached = Inside({.env = {kTraced}}, scan);
  const Outcome logged =
      Inside({.policy = "audit = {file = '/dev/null', record = 'all'}", .env = {kTraced}}, scan);
  if (!IsOuter()) return;
  EXPECT_THAT(answers(native), HasSubstr("::ffff:192.0.2.1 1 1"));
  EXPECT_EQ(answers(cached), answers(native));
  EXPECT_EQ(TripsIn(cached, "QUERY_GID_ENTRY"), 2) << "one for each port" << cached;
  EXPECT_EQ(TripsIn(logged, "QUERY_GID_ENTRY"), 12) << "the log is to have each";
}

TEST_P(Trips, AnObservedScanTakesNone) {
  Confined(kObserve, [] {
    ibv_context* context = OpenDevice();
    EXPECT_LT(SleepsDuring([&] { ScanGids(context, 200); }), 20);
  });
}

// The program hears of the change from the kernel, and on its one core the broker cannot run before
// it has asked again.
TEST_P(RootTrips, NoGidIsStaleOnceItsEventHasCome) {
  const HostChange address("true", "ip address flush dev rd0 to 10.9.0.0/16");
  NativeAndConfined("", [](bool /*confined*/) {
    ibv_context* context = OpenDevice();
    for (const std::string verb : {"add", "del", "add", "del"}) {
      const std::string command = "sleep 0.1; ip address " + verb + " 10.9.0.1/16 dev rd0";
      const std::jthread changer([&] { Shell(command); });
      const sched_param urgent = {1};
      ASSERT_EQ(sched_setscheduler(0, SCHED_FIFO | SCHED_RESET_ON_FORK, &urgent), 0);
      while (PollNow(context->async_fd, POLLIN) == 0) {
        ShowsGid(context, "10.9.0.1");
        usleep(20'000);
      }
      ibv_async_event event{};
      ASSERT_EQ(ibv_get_async_event(context, &event), 0);
      EXPECT_EQ(ShowsGid(context, "10.9.0.1"), verb == "add");
      const sched_param normal = {0};
      sched_setscheduler(0, SCHED_OTHER, &normal);
    }
  });
}

// A pipe stands in for the program's event file, in the moment before the kernel comes to the
// shim's.
TEST_P(Trips, AnEventThatTheProgramHasReadOutdatesItsTables) {
  constexpr size_t kEvents = 20;
  const auto trips_after = [this](ibv_event_type type) {
    const Outcome outcome = Inside({.env = {kTraced}}, [type] {
      ibv_context* context = OpenDevice();
      std::array<int, 2> ends{};
      ASSERT_EQ(pipe(ends.data()), 0);
      context->async_fd = ends[0];
      for (size_t i = 0; i < kEvents; ++i) {
        const ib_uverbs_async_event_desc sent = {1, type, 0};
        ASSERT_EQ(write(ends[1], &sent, sizeof sent), sizeof sent);
        ibv_async_event event{};
        ASSERT_EQ(ibv_get_async_event(context, &event), 0);
        ScanGids(context, 1);
      }
    });
    return TripsIn(outcome, "QUERY_GID_ENTRY");
  };
  const size_t after_changes = trips_after(IBV_EVENT_GID_CHANGE);
  const size_t after_others = trips_after(IBV_EVENT_SM_CHANGE);
  if (!IsOuter()) return;
  EXPECT_EQ(after_changes, kEvents);
  EXPECT_LT(after_others, kEvents / 2);
}

// The kernel would tell of no change there.
TEST_P(RootTrips, NoTableIsKeptOnInfiniBand) {
  const StandIns stand_ins;
  const Outcome outcome = Inside({.env = {kTraced}}, [] { ScanGids(OpenDevice(kStandInNic), 4); });
  EXPECT_EQ(TripsIn(outcome, "QUERY_GID_ENTRY"), IsOuter() ? 4 : 0) << outcome;
}

TEST_P(Trips, NoGidIsStaleAfterAnApply) {
  const Outside outside;
  Confined("", [] {
    ibv_context* context = OpenDevice();
    for (const std::string sources : {"'fe80::/10'", "'192.0.2.1'", "'fe80::/10'"}) {
      // A table that is older than a second would be fetched again anyway.
      std::atomic<bool> applied = false;
      const std::jthread changer([&] {
        EXPECT_EQ(Outside::Apply("rdma.sources = " + sources).status, 0);
        applied = true;
      });
      while (!applied) {
        ShowsGid(context, kAddress0);
        usleep(20'000);
      }
      EXPECT_EQ(ShowsGid(context, kAddress0), sources == "'192.0.2.1'");
    }
  });
}

TEST_P(Trips, TheShimsEventFileGoesWithTheDeviceAndMayBeTakenAway) {
  Confined("", [] {
    const auto open_fds = [] { return ListFolder("/proc/self/fd").size(); };
    ibv_close_device(OpenDevice());
    const size_t before = open_fds();
    ibv_context* context = OpenDevice();
    const int next = dup(0);
    close(next);
    ASSERT_TRUE(ShowsGid(context, kAddress0));
    ASSERT_EQ(fcntl(next, F_GETFD), FD_CLOEXEC);

    // Behind the shim's back, its number comes to mean a file that is never readable.
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    ASSERT_EQ(syscall(SYS_dup3, ends[0], next, 0), next);
    const size_t taken = open_fds();
    EXPECT_TRUE(ShowsGid(context, kAddress0));
    EXPECT_EQ(open_fds(), taken + 1) << "it has asked again";
    ibv_close_device(context);
    EXPECT_EQ(close(next) | close(ends[0]) | close(ends[1]), 0) << "it has closed the program's";
    EXPECT_EQ(open_fds(), before);
  });
}

// The kernel sends the events of a context's queues to its first event file.
TEST_P(Trips, TheShimTakesNoEventFileBeforeTheProgramHas) {
  Confined("", [] {
    const auto fds_taken_by_query = [](bool has_event_file) {
      const int fd = open(kNode0, O_RDWR);
      verbs::Builder context(RDMA_DRIVER_RXE, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
      verbs::Builder events(RDMA_DRIVER_RXE, UVERBS_OBJECT_ASYNC_EVENT,
                            UVERBS_METHOD_ASYNC_EVENT_ALLOC);
      events.Handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, 0);
      EXPECT_EQ(Issue(fd, context) | (has_event_file ? Issue(fd, events) : 0), 0);
      ib_uverbs_gid_entry entry{};
      verbs::Builder query(RDMA_DRIVER_RXE, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY);
      query.Constant(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, 1)
          .Constant(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, 0)
          .Add(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, sizeof(uint32_t), 0)
          .Out(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, entry);
      const size_t before = ListFolder("/proc/self/fd").size();
      EXPECT_EQ(Issue(fd, query), 0);
      return ListFolder("/proc/self/fd").size() - before;
    };
    EXPECT_EQ(fds_taken_by_query(false), 0);
    EXPECT_EQ(fds_taken_by_query(true), 1);
  });
}

TEST_P(Trips, AForkedChildHasOnlyTheProgramsFds) {
  NativeAndConfined("", [](bool confined) {
    const auto open_fds = [] { return ListFolder("/proc/self/fd").size(); };
    ibv_context* context = OpenDevice();
    const size_t before = open_fds();
    ASSERT_TRUE(ShowsGid(context, kAddress0));
    ASSERT_EQ(open_fds(), before + confined);
    InChild([&] { EXPECT_EQ(open_fds(), before); });
  });
}

TEST_P(Trips, PastTheMostTablesEachQueryTakesOne) {
  constexpr size_t kTables = 64;
  constexpr size_t kSlots = 8;
  const Outcome outcome = Inside({.env = {kTraced}}, [] {
    for (size_t i = 0; i < kTables + 1; ++i) EXPECT_TRUE(ShowsGid(OpenDevice(), kAddress0));
  });
  EXPECT_EQ(TripsIn(outcome, "QUERY_GID_ENTRY"), IsOuter() ? kTables + kSlots : 0);
}

TEST_P(RootTrips, PastTheMostAddressesEachQueryTakesOne) {
  const HostChange addresses(
      "seq -f 'address add 10.9.1.%g/32 dev rd0' 255 | ip -batch -; "
      "until grep -qs 0a09: /sys/class/infiniband/rxe0/ports/1/gids/256; do sleep 0.05; done",
      "ip address flush dev rd0 to 10.9.0.0/16");
  const Outcome outcome = Inside({.env = {kTraced}}, [] {
    EXPECT_THAT(ScanGids(OpenDevice(), 257).back(), HasSubstr("::ffff:10.9.1."));
  });
  EXPECT_EQ(TripsIn(outcome, "QUERY_GID_ENTRY"), IsOuter() ? 257 : 0);
}

TEST_P(Trips, ACreateTakesASecondOnlyIfALimitCountsItOrItFails) {
  const Outcome outcome = Inside({.policy = "rdma.limits.cqs = 4", .env = {kTraced}}, [] {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    EXPECT_NE(CreateQp(pd, ibv_create_cq(pd->context, 1, nullptr, nullptr, 0)), nullptr);
    void* const page = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, page, 4096, IBV_ACCESS_LOCAL_WRITE)), EFAULT);
  });
  if (!IsOuter()) return;
  EXPECT_THAT(outcome.Messages(), Contains(ContainsRegex("(create_cq|CQ_CREATE)\\(.*2 trips.$")));
  EXPECT_THAT(outcome.Messages(), Contains(ContainsRegex("(create_qp|QP_CREATE)\\(.*[^]]$")));
  EXPECT_THAT(outcome.Messages(), Contains(ContainsRegex("reg_mr\\(.*2 trips.$")));
}

TEST_P(Trips, ATableGoesWithItsDevicesFdHoweverThatIsClosed) {
  NativeAndConfined("", [](bool /*confined*/) {
    for (const bool is_raw : {false, true}) {
      ibv_context* context = OpenDevice();
      const int other = OpenDevice("rxe1")->cmd_fd;
      ASSERT_TRUE(ShowsGid(context, kAddress0));
      ASSERT_GE(
          is_raw ? syscall(SYS_dup3, other, context->cmd_fd, 0) : dup2(other, context->cmd_fd), 0);
      if (is_raw) usleep(20'000);  // the longest tick is 10 ms
      EXPECT_TRUE(ShowsGid(context, kAddress1));
    }
  });
}

TEST_P(Trips, AnEventBringsWhatLibrdmacmAsksNext) {
  const auto connect = [] {
    const CmPair pair(SocketAddress(kAddress0, 7301));
    for (const rdma_cm_id* id : {pair.client, pair.server}) {
      EXPECT_EQ(id->route.num_paths, 1);
      EXPECT_EQ(PathOf(id->qp).grh.sgid_index, kIpv4GidIndex);
      EXPECT_EQ(PostWrite(id->qp), 0);
    }
    EXPECT_EQ(rdma_get_src_port(pair.client), rdma_get_dst_port(pair.server));
  };
  const Outcome given = Inside({.policy = "rdma.peers = '192.0.2.1'", .env = {kTraced}}, connect);
  const Outcome logged =
      Inside({.policy = "audit = {file = '/dev/null', record = 'all'}", .env = {kTraced}}, connect);
  if (!IsOuter()) return;
  // Those that are left follow a bind, and the client's create_qp.
  EXPECT_EQ(TripsIn(given, "cm_query") + 6, TripsIn(logged, "cm_query")) << given;
  EXPECT_EQ(TripsIn(given, "cm_init_qp_attr"), 1);
  EXPECT_EQ(TripsIn(logged, "cm_init_qp_attr"), 8);
}

// The id of a connection request, whose answers the shim has.
rdma_cm_id* IncomingId(uint16_t port, rdma_port_space space = RDMA_PS_TCP,
                       const char* host = kAddress0) {
  SocketAddress address(host, port);
  rdma_cm_id* listener = CreateId(rdma_create_event_channel(), space);
  EXPECT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
  EXPECT_EQ(Connect(CreateId(rdma_create_event_channel(), space), address), 0);
  rdma_cm_event* request = nullptr;
  if (rdma_get_cm_event(listener->channel, &request) != 0) std::abort();
  return request->id;
}

// Zeros if the kernel has none.
ibv_qp_attr ProposalOf(rdma_cm_id* id, ibv_qp_state state) {
  ibv_qp_attr attributes{};
  attributes.qp_state = state;
  int mask = 0;
  return rdma_init_qp_attr(id, &attributes, &mask) == 0 ? attributes : ibv_qp_attr{};
}

TEST_P(Trips, ACommandOfAnyProcessTakesTheIdsAnswersBack) {
  NativeAndConfined("", [](bool /*confined*/) {
    rdma_cm_id* id = IncomingId(7302);
    uint8_t timeout = 9;
    ASSERT_NE(ProposalOf(id, IBV_QPS_RTS).timeout, timeout);
    ASSERT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1), 0);
    EXPECT_EQ(ProposalOf(id, IBV_QPS_RTS).timeout, timeout);
  });
  // Natively a child may not write to the file at all.
  Confined("", [] {
    rdma_cm_id* id = IncomingId(7303);
    ASSERT_EQ(ProposalOf(id, IBV_QPS_RTR).qp_state, IBV_QPS_RTR);
    InChild([&] { EXPECT_EQ(rdma_reject(id, nullptr, 0), 0); });
    EXPECT_EQ(ProposalOf(id, IBV_QPS_RTR).qp_state, IBV_QPS_RESET);
  });
}

TEST_P(Trips, AnApplyTakesAnIdsAnswersBack) {
  const Outside outside;
  Confined("", [] {
    rdma_cm_id* id = IncomingId(7304);
    ASSERT_NE(ProposalOf(id, IBV_QPS_INIT).qp_access_flags, 0);
    ASSERT_EQ(Outside::Apply("rdma.remote_access = []").status, 0);
    EXPECT_EQ(ProposalOf(id, IBV_QPS_INIT).qp_access_flags, 0);
  });
}

TEST_P(RootTrips, ANewChoiceOfGidTakesAProposedPathBack) {
  const HostChange address(
      "ip address add 10.9.0.1/16 dev rd0; until grep -qs 0a09:0001 "
      "/sys/class/infiniband/rxe0/ports/1/gids/[0-9]; do sleep 0.05; done",
      "ip address flush dev rd0 to 10.9.0.0/16");
  const Outcome outcome = Inside({.policy = "rdma.set.gid = '10.9.0.0/16'", .env = {kTraced}}, [] {
    rdma_cm_id* id = IncomingId(7306, RDMA_PS_TCP, "10.9.0.1");
    ASSERT_EQ(ProposalOf(id, IBV_QPS_RTR).qp_state, IBV_QPS_RTR);
    Shell("ip address del 10.9.0.1/16 dev rd0; ip address add 10.9.0.2/16 dev rd0");
    ASSERT_TRUE(Eventually([&] { return ShowsGid(id->verbs, "10.9.0.2"); }));
    EXPECT_EQ(ProposalOf(id, IBV_QPS_RTR).qp_state, IBV_QPS_RESET);
  });
  EXPECT_EQ(TripsIn(outcome, "cm_init_qp_attr"), 1) << outcome;
}

// Asking would settle its Q_Key, which the program may yet choose.
TEST_P(Trips, NoProposalIsAskedAheadForADatagramId) {
  const Outcome outcome = Inside({.env = {kTraced}}, [] {
    EXPECT_EQ(ProposalOf(IncomingId(7305, RDMA_PS_UDP), IBV_QPS_INIT).qkey, RDMA_UDP_QKEY);
  });
  EXPECT_EQ(TripsIn(outcome, "cm_init_qp_attr"), 1) << outcome;
}

TEST_P(RootTrips, APortsOwnLidIsReadOnceUntilItChanges) {
  const StandIns stand_ins;
  NativeAndConfined("rdma.peers = 'self'", [](bool confined) {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice(kStandInNic));
    ibv_cq* cq = ibv_create_cq(pd->context, 1, nullptr, nullptr, 0);
    const auto connect = [&](uint16_t lid) {
      ibv_qp* qp = CreateQp(pd, cq);
      ibv_ah_attr path{};
      path.port_num = 1;
      path.dlid = lid;
      return MoveToInit(qp) | MoveToRtr(qp, qp->qp_num, path);
    };
    const auto set_lid = [&](int lid) {
      std::ofstream("/sys/module/standin_nic/parameters/lid") << lid;
      ibv_async_event event{};
      ASSERT_EQ(ibv_get_async_event(pd->context, &event), 0);
    };
    ASSERT_EQ(connect(7), 0);
    const long queries = NicParameter("port_queries");
    for (int i = 0; i < 20; ++i) ASSERT_EQ(connect(7), 0);
    EXPECT_LT(NicParameter("port_queries") - queries, 20);
    set_lid(9);
    EXPECT_EQ(connect(7), confined ? EACCES : 0);
    set_lid(7);
  });
}

}  // namespace
}  // namespace rdmashim::test
