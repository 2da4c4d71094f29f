// rdma.devx = "vetted", the default, on stock libmlx5 and the stand-in NIC.
#include "tests/guest/devx.h"

#include <gmock/gmock.h>

#include <thread>

#include "tests/guest/outside.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_USER_SUITE(Devx);
RDMASHIM_USER_SUITE(DevxRaces);

std::string Vetted(const std::string& rules = "") { return "[rdma]\n" + rules + "\n"; }

bool NicWasGiven(int lid) { return (NicParameter("lids") >> lid & 1) != 0; }

TEST_P(Devx, AQpReachesAnAllowedLidIsRefusedAnotherAndCountsAgainstQps) {
  const StandIns stand_ins;
  const Outcome outcome = Confined(Vetted("peers = 'lid:7'\nlimits.qps = 2"), [] {
    ibv_context* context = OpenDevx();
    ASSERT_NE(context, nullptr);
    std::vector<char> queues(1 << 16);
    EXPECT_NE(mlx5dv_devx_umem_reg(context, queues.data(), queues.size(), IBV_ACCESS_LOCAL_WRITE),
              nullptr);
    const DevxQp qp(context);
    EXPECT_EQ(qp.Connect({{kLid, 7}}), 0);
    EXPECT_EQ(NicParameter("ready_qps"), 1);
    EXPECT_EQ(qp.Connect({{kLid, 9}}), EACCES);
    EXPECT_TRUE(NicWasGiven(7));
    EXPECT_FALSE(NicWasGiven(9));

    ibv_pd* pd = ibv_alloc_pd(context);
    ibv_cq* cq = ibv_create_cq(context, 4, nullptr, nullptr, 0);
    EXPECT_NE(CreateQp(pd, cq), nullptr);
    EXPECT_EQ(DevxQp(context).error, ENOMEM);
    EXPECT_EQ(CreateQp(pd, cq), nullptr);
    EXPECT_EQ(OwnStatus()["used"]["qps"], 2);
    EXPECT_EQ(mlx5dv_devx_obj_destroy(qp.object), 0);
    EXPECT_EQ(DevxQp(context).error, 0);
    ibv_close_device(context);
    EXPECT_EQ(DevxQp(OpenDevx()).error, 0);
  });
  EXPECT_THAT(outcome.err, HasSubstr("INIT2RTR_QP dlid=9}): rdma.peers does not have \"lid:9\""));
}

TEST_P(Devx, TheExamplesForNcclAndNvshmemLetItsQpsConnect) {
  const StandIns stand_ins;
  for (const std::string name : {"nccl", "nvshmem"}) {
    const Outcome outcome = Confined(ReadFile(Source("examples/policies/" + name + ".toml")), [] {
      ibv_context* context = OpenDevx();
      ASSERT_NE(context, nullptr);
      EXPECT_EQ(DevxQp(context).Connect({{kLid, 7}}), 0);
    });
    EXPECT_THAT(outcome.Messages(), IsEmpty()) << name;
  }
}

TEST_P(Devx, TrueHoldsNoOtherKeyAndFalseGivesNoContext) {
  const StandIns stand_ins;
  EXPECT_THAT(Confined("rdma = {devx = true, peers = 'lid:7', limits.qps = 1}",
                       [] {
                         ibv_context* context = OpenDevx();
                         for (const int lid : {9, 10})
                           EXPECT_EQ(DevxQp(context).Connect({{kLid, lid}}), 0);
                         EXPECT_EQ(Create(context, Box("CREATE_SQ")), 0);
                         EXPECT_NE(CreateQp(ibv_alloc_pd(context),
                                            ibv_create_cq(context, 4, nullptr, nullptr, 0)),
                                   nullptr);
                       })
                  .Messages(),
              IsEmpty());
  Confined("rdma.devx = false", [] { EXPECT_EQ(OpenDevx(), nullptr); });
}

// A command, and the one rule that refuses it.
struct FirmwareCase {
  const char* rule;
  const char* opcode;
  Fields fields;
};

int Try(ibv_context* context, const FirmwareCase& one) {
  if (std::string(one.opcode).starts_with("CREATE"))
    return Create(context, Box(one.opcode, one.fields));
  const DevxQp qp(context);
  return qp.Modify(one.opcode, one.fields);
}

// Natively each succeeds. Confined none reaches firmware, and the log has each rule in its turn.
template <typename Test>
void ExpectEachIsRefused(Test native_and_confined, const std::string& rules,
                         const std::vector<FirmwareCase>& cases) {
  const Log log;
  native_and_confined(log.Keys() + Vetted(rules), [&](bool confined) {
    ibv_context* context = OpenDevx();
    for (const FirmwareCase& one : cases) {
      const long before =
          NicParameter("commands") + (std::string(one.opcode).starts_with("CREATE") ? 0 : 1);
      EXPECT_EQ(Try(context, one) != 0, confined) << one.rule << " " << one.fields.back().first;
      EXPECT_EQ(NicParameter("commands") - before, confined ? 0 : 1);
    }
  });
  if (!GuestTest::IsOuter()) return;
  std::map<std::string, int> refusals;
  for (const Json& record : log.Read()) refusals[record["rule"]] += record["count"].get<int>();
  std::map<std::string, int> expected;
  for (const FirmwareCase& one : cases) ++expected[one.rule];
  EXPECT_EQ(refusals, expected);
}

TEST_P(Devx, EachFieldIsJudgedByItsTwinsKey) {
  const StandIns stand_ins;
  const std::string path = "primary_address_path.";
  const std::string other = "secondary_address_path.";
  const uint32_t alternate = FirmwareConstant("ALT_ADDR_PATH");
  const std::pair<std::string, uint64_t> pages = {"access_mode_1_0", 1};
  ExpectEachIsRefused(
      [this](const auto&... arguments) { NativeAndConfined(arguments...); },
      "peers = 'lid:7'\nsources = 'fe80::/64'\npkeys = '0xffff'\ntraffic_classes = 0\n"
      "service_levels = 0\nremote_access = []\nqp_types = 'rc'",
      {{"rdma.peers", "INIT2RTR_QP", {{kLid, 0}}},
       {"rdma.peers", "RTS2RTS_QP", {{kLid, 8}}},
       {"rdma.peers", "RTS2RTS_QP", {{"opt_param_mask", FirmwareConstant("PRIMARY_ADDR_PATH")}}},
       {"rdma.peers",
        "INIT2RTR_QP",
        {{kLid, 7}, {"opt_param_mask", alternate}, {other + "rlid", 9}}},
       {"rdma.peers", "INIT2INIT_QP", {{other + "rlid", 10}}},
       {"rdma.peers", "INIT2RTR_QP", {{kLid, 7}, {path + "grh", 1}, {path + "rgid_rip", 5}}},
       {"rdma.peers", "CREATE_QP", {{kLid, 11}}},
       {"rdma.sources", "RTS2RTS_QP", {{path + "src_addr_index", 3}}},
       {"rdma.pkeys", "RST2INIT_QP", {{path + "pkey_index", 1}}},
       {"rdma.pkeys", "RTS2RTS_QP", {{other + "pkey_index", 2}}},
       {"rdma.traffic_classes", "RTS2RTS_QP", {{path + "tclass", 0x81}}},
       {"rdma.service_levels", "INIT2RTR_QP", {{kLid, 7}, {path + "sl", 8}}},
       {"rdma.service_levels", "RTS2RTS_QP", {{other + "sl", 1}}},
       {"rdma.remote_access", "INIT2INIT_QP", {{"qpc.rre", 1}}},
       {"rdma.remote_access", "RST2INIT_QP", {{"qpc.rwe", 1}}},
       {"rdma.remote_access", "RTS2RTS_QP", {{"qpc.rae", 1}}},
       {"rdma.remote_access", "CREATE_MKEY", {pages, {"rr", 1}}},
       {"rdma.remote_access", "CREATE_MKEY", {pages, {"rw", 1}}},
       {"rdma.remote_access", "CREATE_MKEY", {pages, {"a", 1}}},
       {"rdma.remote_access", "CREATE_MKEY", {pages, {"umr_en", 1}}},
       {"rdma.qp_types", "CREATE_QP", {{"st", 1}}},
       {"rdma.qp_types", "CREATE_QP", {{"st", 2}}},
       {"rdma.qp_types", "CREATE_QP", {{"st", 3}}},
       {"rdma.qp_types", "CREATE_QP", {{"st", 5}}},
       {"rdma.qp_types", "CREATE_DCT", {{"dct_context_entry.tclass", 0}}},
       {"rdma.qp_types", "RTS2RTS_QP", {{"st", 2}}},
       {"rdma.devx", "INIT2RTR_QP", {{kLid, 7}, {path + "fl", 1}}},
       {"rdma.devx", "RTS2RTS_QP", {{other + "fl", 1}}},
       {"rdma.devx", "CREATE_QP", {{"st", 8}}},
       {"rdma.devx", "CREATE_MKEY", {{"access_mode_1_0", 0}}},
       {"rdma.devx", "CREATE_MKEY", {{"access_mode_1_0", 2}, {"access_mode_4_2", 1}}},
       {"rdma.devx", "CREATE_SQ", {{"obj_type", 0}}},
       {"rdma.devx", "CREATE_GENERAL_OBJECT", {{"obj_type", 0xd}}},
       {"rdma.devx", "CREATE_CQ", {{"vhca_tunnel_id", 1}}}});
}

TEST_P(Devx, OnRoceAndForADcTargetTooEachFieldIsJudged) {
  const StandIns stand_ins("580.142", "roce=1");
  const std::string type = "/sys/class/infiniband/standin0/ports/1/gid_attrs/types/0";
  const HostChange version("echo 'RoCE v2' >/run/type; mount --bind /run/type " + type,
                           "umount " + type);
  const std::string path = "primary_address_path.";
  const std::string dct = "dct_context_entry.";
  const std::pair<std::string, uint64_t> peer = {path + "rgid_rip", 0xffff'c000'0202};
  const std::string rules =
      "peers = '192.0.2.2'\nsources = 'fe80::/64'\npkeys = '0xffff'\ntraffic_classes = [0, 106]\n"
      "service_levels = 0\nremote_access = 'read'\nqp_types = ['rc', 'driver']";
  ExpectEachIsRefused([this](const auto&... arguments) { NativeAndConfined(arguments...); }, rules,
                      {{"rdma.peers", "INIT2RTR_QP", {{peer.first, peer.second + 1}}},
                       {"rdma.sources", "INIT2RTR_QP", {peer, {path + "src_addr_index", 1}}},
                       {"rdma.traffic_classes", "INIT2RTR_QP", {peer, {path + "dscp", 27}}},
                       {"rdma.traffic_classes", "INIT2RTR_QP", {peer, {path + "tclass", 104}}},
                       {"rdma.service_levels", "INIT2RTR_QP", {peer, {path + "eth_prio", 4}}},
                       {"rdma.sources", "CREATE_DCT", {{dct + "my_addr_index", 1}}},
                       {"rdma.pkeys", "CREATE_DCT", {{dct + "pkey_index", 1}}},
                       {"rdma.traffic_classes", "CREATE_DCT", {{dct + "tclass", 8}}},
                       {"rdma.traffic_classes", "CREATE_DCT", {{dct + "dscp", 32}}},
                       {"rdma.service_levels", "CREATE_DCT", {{dct + "eth_prio", 1}}},
                       {"rdma.remote_access", "CREATE_DCT", {{dct + "rwe", 1}}},
                       {"rdma.remote_access", "CREATE_DCT", {{dct + "rae", 1}}}});
  EXPECT_THAT(
      Confined(
          Vetted(rules),
          [&] {
            ibv_context* context = OpenDevx();
            EXPECT_EQ(DevxQp(context).Connect({peer, {path + "dscp", 106 >> 2}, {"qpc.rre", 1}}),
                      0);
            EXPECT_EQ(Create(context, Box("CREATE_DCT", {{dct + "rre", 1}})), 0);
            EXPECT_EQ(DevxQp(context, {{"st", 5}}).Connect({}), 0);
            EXPECT_EQ(Create(context, Box("CREATE_MKEY", {{"access_mode_1_0", 3}, {"rr", 1}})), 0);
          })
          .Messages(),
      IsEmpty());
}

TEST_P(Devx, OnRoceV1TheClassIsJudgedAndNotTheDscp) {
  const StandIns stand_ins("580.142", "roce=1");
  Confined(Vetted("traffic_classes = 106"), [] {
    const DevxQp qp(OpenDevx());
    const std::pair<std::string, uint64_t> peer = {"primary_address_path.rgid_rip", 5};
    EXPECT_EQ(qp.Connect({peer, {"primary_address_path.tclass", 106}}), 0);
    EXPECT_EQ(qp.Connect({peer, {"primary_address_path.dscp", 106 >> 2}}), EACCES);
  });
}

TEST_P(Devx, ALogIsReplayedAsTheBrokerWouldJudgeIt) {
  const StandIns stand_ins;
  const Log log;
  Confined(log.Keys("all") + "rdma.devx = true", [] {
    EXPECT_EQ(DevxQp(OpenDevx()).Connect({{kLid, 9}}), 0);
  });
  EXPECT_FALSE(log.Read().empty());
  const Scratch folder;
  for (const auto& [policy, status] :
       {std::pair(std::string("rdma = {devx = true, peers = 'lid:7', limits.qps = 0}"), 0),
        {Vetted("peers = 'lid:9'"), 0},
        {Vetted("peers = 'lid:7'"), 1},
        {"rdma.devx = false", 1}}) {
    const Outcome outcome =
        Rdmashim({"check", folder.Write("policy.toml", policy), "--against", log.path()});
    EXPECT_EQ(outcome.status, status) << policy << outcome;
  }
}

TEST_P(Devx, ShortAndTunnelledInboxesAreRefusedAndAHiddenGidIsNotShown) {
  const StandIns stand_ins;
  const Outcome outcome = NativeAndConfined(Vetted("sources = '10.0.0.0/8'"), [](bool confined) {
    ibv_context* context = OpenDevx();
    const int refusal = confined ? EOPNOTSUPP : 0;
    Box cut("CREATE_QP");
    cut.bytes.resize(64);
    EXPECT_EQ(Create(context, cut), refusal);
    EXPECT_EQ(General(context, Box("QUERY_HCA_CAP", {{"vhca_tunnel_id", 1}})), refusal);
    EXPECT_EQ(General(context, Box("CREATE_QP")), refusal);
    for (const char* query : {"QUERY_HCA_CAP", "QUERY_LAG", "QUERY_HCA_VPORT_CONTEXT"})
      EXPECT_EQ(General(context, Box(query)), 0);
    Box address;
    EXPECT_EQ(General(context, Box("QUERY_ROCE_ADDRESS"), &address), 0);
    EXPECT_EQ(address.Get("source_l3_address") == 0, confined);

    // Firmware's own refusal comes back with its outbox.
    const DevxQp qp(context);
    Box outbox;
    EXPECT_EQ(qp.Send(Box("RTR2RTS_QP", {{"init2rtr_qp_in.qpn", qp.number}}), outbox), EREMOTEIO);
    EXPECT_NE(outbox.bytes[0], 0);
  });
  for (const char* cause : {"a short inbox", "a tunnelled command", "rdma.devx is \"vetted\""})
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  Confined("", [] {
    EXPECT_EQ(General(OpenDevice(kStandInNic), Box("QUERY_HCA_CAP", {{"vhca_tunnel_id", 1}})),
              EOPNOTSUPP);
  });
}

TEST_P(Devx, EachKindOfObjectCountsAgainstItsOwnLimit) {
  const StandIns stand_ins;
  Confined(Vetted("limits = {cqs = 1, mrs = 1, srqs = 1, pds = 1, qps = 1}"), [] {
    ibv_context* context = OpenDevx();
    const Box key("CREATE_MKEY", {{"access_mode_1_0", 1}});
    for (const auto& [first, second] : {std::pair(Box("CREATE_CQ"), Box("CREATE_CQ")),
                                        {key, key},
                                        {Box("CREATE_RMP"), Box("CREATE_XRQ")},
                                        {Box("ALLOC_PD"), Box("ALLOC_PD")},
                                        {Box("CREATE_DCT"), Box("CREATE_QP")}}) {
      EXPECT_EQ(Create(context, first), 0);
      EXPECT_EQ(Create(context, second), ENOMEM);
    }
    EXPECT_EQ(Create(context, Box("CREATE_GENERAL_OBJECT", {{"obj_type", 0x2c}})), 0);
  });
}

TEST_P(Devx, AUmemIsChargedAndRefundedByItsOwnSize) {
  const StandIns stand_ins;
  Confined(Vetted("limits.pinned_memory = '1MiB'"), [] {
    ibv_context* context = OpenDevx();
    void* memory = aligned_alloc(4096, 2 << 20);
    const auto pin = [&](size_t kibibytes, void* start = nullptr) {
      return mlx5dv_devx_umem_reg(context, start == nullptr ? memory : start, kibibytes << 10,
                                  IBV_ACCESS_LOCAL_WRITE);
    };
    const auto used = [] { return OwnStatus()["used"]["pinned_memory"].get<long>() >> 10; };
    ASSERT_NE(pin(4), nullptr);
    for (int round = 0; round < 3; ++round) {
      mlx5dv_devx_umem* large = pin(1000);
      ASSERT_NE(large, nullptr);
      EXPECT_EQ(used(), 1004);
      EXPECT_EQ(ErrorOf(pin(24)), ENOMEM);
      EXPECT_EQ(ErrorOf(ibv_reg_mr(ibv_alloc_pd(context), memory, 24 << 10, 0)), ENOMEM);
      EXPECT_EQ(mlx5dv_devx_umem_dereg(large), 0);
      EXPECT_EQ(ErrorOf(pin(1000, At(uintptr_t{1} << 40))), EFAULT);
      EXPECT_EQ(used(), 4);
    }
    ibv_close_device(context);
    EXPECT_EQ(used(), 0);
  });
}

TEST_P(Devx, GpuMemoryIsRegisteredFromItsFirstByte) {
  const StandIns stand_ins;
  const auto register_whole = [] {
    GpuClient gpu;
    gpu.Memory(5, 1 << 20);
    mlx5dv_devx_umem_in umem = {.addr = nullptr,
                                .size = 1 << 20,
                                .access = IBV_ACCESS_LOCAL_WRITE,
                                .pgsz_bitmap = 4096,
                                .comp_mask = MLX5DV_UMEM_MASK_DMABUF,
                                .dmabuf_fd = gpu.ExportWhole(5, 1 << 20)};
    ibv_context* context = OpenDevx();
    EXPECT_EQ(ErrorOf(mlx5dv_devx_umem_reg_ex(context, &umem)), 0);
    umem.comp_mask = 0;
    EXPECT_EQ(ErrorOf(mlx5dv_devx_umem_reg_ex(context, &umem)), EACCES);
  };
  Confined(Vetted(), register_whole);
  Confined("rdma.devx = true", register_whole);
}

TEST_P(Devx, ItsQpsAndVerbsQpsThatItMovesAreListedAndCut) {
  const StandIns stand_ins;
  const Outside outside;
  for (const std::string& policy : {Vetted("peers = 'lid:7-9'"), std::string("rdma.devx = true")}) {
    Confined(policy, [] {
      ibv_context* context = OpenDevx();
      const DevxQp own(context);
      const DevxQp moved(
          CreateQp(ibv_alloc_pd(context), ibv_create_cq(context, 4, nullptr, nullptr, 0)));
      const DevxQp spared(context);
      const long ready = NicParameter("ready_qps");
      for (const DevxQp* qp : {&own, &moved})
        ASSERT_EQ(qp->Connect({{kLid, 7}, {"remote_qpn", 99}}), 0);
      ASSERT_EQ(spared.Connect({{kLid, 8}}), 0);
      const Json listed = Outside::Report({"connections"})["connections"];
      ASSERT_EQ(listed.size(), 3);
      for (const Json& row : listed) {
        EXPECT_EQ(Json({row["type"], row["state"], row["sent_per_second"]}),
                  Json({"rc", "rts", 0}));
        EXPECT_EQ(row["peer"], row["qp"] == spared.number ? "lid:8" : "lid:7");
      }
      // The stand-in's firmware ignores this, so the QP stays connected to the first.
      ASSERT_EQ(own.Modify("RTS2RTS_QP",
                           {{"opt_param_mask", FirmwareConstant("PRIMARY_ADDR_PATH")}, {kLid, 9}}),
                0);
      EXPECT_EQ(Outside::Report({"cut", Outside::Self(), "--peer", "lid:7"})["cut"].size(), 2);
      EXPECT_EQ(NicParameter("ready_qps") - ready, 1);
      for (const DevxQp* qp : {&own, &moved}) EXPECT_EQ(qp->Connect({{kLid, 7}}), EACCES);
      EXPECT_EQ(own.Connect({{kLid, 8}}), 0);
      EXPECT_EQ(Outside::Apply("rdma.devx = false").status, 0);
      EXPECT_EQ(NicParameter("ready_qps") - ready, 0);
    });
  }
}

TEST_P(Devx, LearnWritesTheLeastThatItNeedsAndTraceShowsEachCommand) {
  const StandIns stand_ins;
  const Scratch folder;
  const std::string learnt = folder.path() + "/learnt.toml";
  const auto connect = [] {
    EXPECT_EQ(DevxQp(OpenDevx()).Connect({{kLid, 12}, {"qpc.rwe", 1}}), 0);
  };
  if (getenv("DEVX_TEST_LEARNS") != nullptr) return connect();
  Inside({.mode = Mode::kNative, .env = {"LEARNT=" + learnt}}, [] {
    const Outcome outcome =
        Execute({.argv = {Built("rdmashim"), "learn", "-o", getenv("LEARNT"), "--",
                          Built("guest_tests"), "--gtest_filter=Devx.Learn*"},
                 .mode = Mode::kNative,
                 .env = {"DEVX_TEST_LEARNS=1"}});
    EXPECT_EQ(outcome.status, 0) << outcome;
  });
  const std::string policy = IsOuter() ? ReadFile(learnt) : "";
  const Outcome traced = Inside({.policy = policy, .env = {"RDMASHIM_LOG=trace"}}, connect);
  for (const char* line : {"devx = \"vetted\"", "peers = [\"lid:12\"]", "qp_types = [\"rc\"]",
                           "remote_access = [\"write\"]", "qps = 1"}) {
    EXPECT_THAT(policy, HasSubstr(line));
  }
  EXPECT_THAT(traced.err, HasSubstr("inbox={INIT2RTR_QP access_flags=remote_write dlid=12}) = 0"));
}

TEST_P(Devx, UcxGetsAsFarConfinedAsNatively) {
  const StandIns stand_ins;
  Launch launch = {.argv = {"ucx_info", "-d"},
                   .mode = Mode::kNative,
                   .user = GetParam(),
                   .env = {"UCX_MODULES=ib", "UCX_LOG_LEVEL=debug"}};
  const auto findings = [](const Outcome& outcome) {
    const Scratch folder;
    return Shell("grep -aoE '(Memory domain|Transport|Device): .*|standin0: md open by .*' " +
                 folder.Write("said", outcome.out));
  };
  const std::string native = findings(Execute(launch));
  EXPECT_THAT(native, HasSubstr("Memory domain: standin0"));
  launch.mode = Mode::kPreload;
  launch.policy = ReadFile(Source("examples/policies/ucx-mpi.toml"));
  const Outcome confined = Execute(launch);
  EXPECT_EQ(findings(confined), native);
  EXPECT_THAT(confined.Messages(), IsEmpty());
}

TEST_P(DevxRaces, AThreadRewritingTheInboxNeverWins) {
  const StandIns stand_ins;
  const Launch launch = {.policy = Vetted("peers = 'lid:7'"),
                         .env = {"RDMASHIM_LOG=error"},
                         .timeout = LongestTimeout()};
  Inside(launch, [] {
    const DevxQp qp(OpenDevx());
    Box inbox("INIT2RTR_QP", {{"init2rtr_qp_in.qpn", qp.number}, {kLid, 7}});
    const size_t place = static_cast<size_t>(
        std::ranges::find(inbox.bytes.begin() + 16, inbox.bytes.end(), 7) - inbox.bytes.begin());
    // The shim's copy lies after the header and the three attributes, where the broker reads it.
    const std::string maps =
        Shell("grep rdmashim-mailbox /proc/" + std::to_string(getpid()) + "/maps");
    auto* mailbox = static_cast<protocol::Mailbox*>(At(std::stoul(maps, nullptr, 16)));
    const std::array<volatile uint8_t*, 2> copies = {
        &inbox.bytes[place],
        reinterpret_cast<uint8_t*>(&mailbox->slots[0].request[24 + 3 * 16 + place])};
    for (volatile uint8_t* lid : copies) {
      inbox.bytes[place] = 7;
      const std::jthread rewriter([lid](const std::stop_token& stop) {
        for (uint8_t next = 7; !stop.stop_requested(); next ^= 7 ^ 9) *lid = next;
      });
      std::map<int, int> results;
      Box outbox;
      const int rounds = Rounds(300, 10'000);
      for (int round = 0; round < rounds || (results.size() < 2 && round < 100'000); ++round)
        ++results[qp.Send(inbox, outbox)];
      EXPECT_GT(results[0], 0);
      EXPECT_GT(results[EACCES], 0);
    }
    EXPECT_FALSE(NicWasGiven(9));
  });
  Inside({.mode = Mode::kNative}, [] {
    EXPECT_EQ(DevxQp(OpenDevx()).Connect({{kLid, 9}}), 0);
    EXPECT_TRUE(NicWasGiven(9));
  });
}

}  // namespace
}  // namespace rdmashim::test
