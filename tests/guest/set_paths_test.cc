// rdma.set.traffic_class and rdma.set.service_level hold on every road, and are never a surprise.
#include "tests/guest/bare_context.h"
#include "tests/guest/devx.h"
#include "tests/guest/outside.h"
#include "tests/guest/rdma.h"
#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;

RDMASHIM_USER_SUITE(SetPaths);

// Each would give another result if it were applied twice.
constexpr const char* kSetClasses = R"([rdma.set]
traffic_class = { 0 = 106, 192 = 192, other = 32 }
service_level = { 0 = 3, other = 5 }
)";

int ClassOf(ibv_qp* qp) { return PathOf(qp).grh.traffic_class; }

int ConnectAsking(const Loopback& pair, uint8_t traffic_class) {
  ibv_qp* qp = CreateQp(pair.pd, pair.cq);
  ibv_ah_attr path = PathTo(kAddress0);
  path.grh.traffic_class = traffic_class;
  EXPECT_EQ(MoveToInit(qp), 0);
  EXPECT_EQ(MoveToRtr(qp, qp->qp_num, path), 0);
  return ClassOf(qp);
}

std::vector<Json> EventsIn(const Log& log, const std::string& event) {
  std::vector<Json> records = log.ReadAll();
  std::erase_if(records, [&](const Json& one) { return one.value("event", "") != event; });
  return records;
}

TEST_P(SetPaths, AQpGetsTheMapsValuesAndReadsThemBack) {
  NativeAndConfined(kSetClasses, [](bool confined) {
    Loopback pair;
    EXPECT_EQ(pair.RoundTrip("moves"), "moves");
    EXPECT_EQ(ConnectAsking(pair, 0), confined ? 106 : 0);
    EXPECT_EQ(ConnectAsking(pair, 192), 192);
    EXPECT_EQ(ConnectAsking(pair, 106), confined ? 32 : 106);
  });
}

// Soft-RoCE keeps no service level.
TEST_P(SetPaths, TheDriverIsGivenTheLevel) {
  const StandIns stand_ins;
  NativeAndConfined(kSetClasses, [](bool confined) {
    const StandInLink link;
    EXPECT_EQ(PathOf(link.qps[0]).sl, confined ? 3 : 0);
  });
}

TEST_P(SetPaths, TheRulesJudgeTheResult) {
  const std::string rules = "rdma.traffic_classes = 106\nrdma.service_levels = 3\n";
  for (const std::string set : {"", "rdma.set = { traffic_class = 106, service_level = 3 }"}) {
    Confined(rules + set, [&] {
      ibv_context* context = OpenDevice();
      ibv_pd* pd = ibv_alloc_pd(context);
      ibv_ah_attr path = PathTo(kAddress0);
      EXPECT_EQ(ErrorOf(ibv_create_ah(pd, &path)), set.empty() ? EACCES : 0);
      ibv_qp* qp = CreateQp(pd, ibv_create_cq(context, 4, nullptr, nullptr, 0));
      EXPECT_EQ(ConnectToItself(qp), set.empty() ? EACCES : 0);
      // The kernel takes no alternate path on RoCE, so one that is allowed gets its EINVAL.
      ibv_qp_attr other{};
      other.alt_ah_attr = path;
      other.alt_port_num = 1;
      EXPECT_EQ(ibv_modify_qp(qp, &other, IBV_QP_ALT_PATH), set.empty() ? EACCES : EINVAL);
    });
  }
  Confined(rules + "rdma.set = { traffic_class = 32, service_level = 3 }", [] {
    ibv_ah_attr path = PathTo(kAddress0);
    path.grh.traffic_class = 106;
    EXPECT_EQ(ErrorOf(ibv_create_ah(ibv_alloc_pd(OpenDevice()), &path)), EACCES);
  });
}

TEST_P(SetPaths, BothEndsOfRdmaCmGetThemOnce) {
  NativeAndConfined(kSetClasses, [](bool confined) {
    const CmPair pair({kAddress0, FreshPort()});
    for (const rdma_cm_id* id : {pair.client, pair.server})
      EXPECT_EQ(ClassOf(id->qp), confined ? 106 : 0);

    // The route has the class that the peer is asked to use.
    rdma_cm_id* id = CreateId(rdma_create_event_channel());
    uint8_t asked = 7;
    ASSERT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &asked, 1), 0);
    ASSERT_EQ(Connect(id, {kAddress0, FreshPort()}), 0);
    EXPECT_EQ(id->route.path_rec[0].traffic_class, confined ? 32 : 7);
    EXPECT_EQ(pair.client->route.path_rec[0].traffic_class, confined ? 106 : 0);
  });
}

TEST_P(SetPaths, FirmwareIsGivenThemOnInfiniBand) {
  const StandIns stand_ins;
  NativeAndConfined(kSetClasses, [](bool confined) {
    const std::string path = "primary_address_path.";
    const std::string other = "secondary_address_path.";
    const DevxQp qp(OpenDevx());
    ASSERT_EQ(qp.Modify("INIT2RTR_QP", {{kLid, 7},
                                        {path + "grh", 1},
                                        {"opt_param_mask", FirmwareConstant("ALT_ADDR_PATH")},
                                        {other + "rlid", 8},
                                        {other + "sl", 1}}),
              0);
    const Box given = LastInbox();
    EXPECT_EQ(given.Get(path + "sl"), confined ? 3 : 0);
    EXPECT_EQ(given.Get(path + "tclass"), confined ? 106 : 0);
    EXPECT_EQ(given.Get(other + "sl"), confined ? 5 : 1);
    EXPECT_EQ(given.Get(other + "tclass"), 0) << "it has no GRH";
    EXPECT_EQ(given.Get(kLid), 7);
    ASSERT_EQ(qp.Modify("RTR2RTS_QP"), 0);
    EXPECT_EQ(LastInbox().Get(path + "sl"), 0) << "it has no path";
  });
}

TEST_P(SetPaths, FirmwareIsGivenThemOnRoce) {
  const StandIns stand_ins("580.142", "roce=1");
  NativeAndConfined(
      std::string("rdma.qp_types = ['rc', 'driver']\n") + kSetClasses, [](bool confined) {
        const std::string path = "primary_address_path.";
        ibv_context* context = OpenDevx();
        for (const auto& [asked, used] : {std::pair(0, 106), {192, 192}, {8, 32}}) {
          ASSERT_EQ(DevxQp(context).Modify("INIT2RTR_QP",
                                           {{path + "rgid_rip", 5}, {path + "dscp", asked >> 2}}),
                    0);
          EXPECT_EQ(LastInbox().Get(path + "dscp"), (confined ? used : asked) >> 2);
          EXPECT_EQ(LastInbox().Get(path + "tclass"), confined ? used : 0);
          EXPECT_EQ(LastInbox().Get(path + "eth_prio"), confined ? 3 : 0);
        }
        ASSERT_EQ(Create(context, Box("CREATE_DCT")), 0);
        EXPECT_EQ(LastInbox().Get("dct_context_entry.dscp"), confined ? 106 >> 2 : 0);
        EXPECT_EQ(LastInbox().Get("dct_context_entry.tclass"), confined ? 106 : 0);
        EXPECT_EQ(LastInbox().Get("dct_context_entry.eth_prio"), confined ? 3 : 0);
      });
}

TEST_P(SetPaths, EfaIsGivenTheLevelEvenByALibraryThatKnowsOfNone) {
  const StandIns stand_ins("580.142", "driver_id=" + std::to_string(RDMA_DRIVER_EFA));
  NativeAndConfined("rdma.set.service_level = 8", [](bool confined) {
    BareContext context(RDMA_DRIVER_EFA);
    ASSERT_EQ(context.CreateCq({}), 0);
    std::array<uint8_t, 24> payload{};  // struct efa_ibv_create_qp
    payload[15] = 9;
    for (const size_t size : {16, 17, 24}) {
      ASSERT_EQ(context.CreateQp(verbs::BytesOf(payload).first(size)), 0);
      std::vector<uint8_t> wanted(payload.begin(), payload.end());
      wanted[18] = confined ? 8 : 0;
      EXPECT_EQ(NicBytes("last_payload"), wanted) << size;
    }
  });
}

TEST_P(SetPaths, TheTraceTheLogAndConnectionsShowWhatWasAskedAndUsed) {
  const Log log;
  const Outside outside;
  const Outcome outcome =
      Inside({.policy = "audit = { flows = true, file = '" + log.path() + "' }\n" + kSetClasses,
              .env = {"RDMASHIM_LOG=trace"}},
             [] {
               const Loopback pair;
               const Json row = Outside::Report({"connections", Outside::Self()})["connections"][0];
               EXPECT_EQ(row["asked"],
                         Json::parse(R"({"gid_index":1,"traffic_class":0,"service_level":0})"));
               EXPECT_EQ(row["used"],
                         Json::parse(R"({"gid_index":1,"traffic_class":106,"service_level":3})"));
               EXPECT_THAT(Outside::Rdmashim({"connections", Outside::Self()}).out,
                           HasSubstr("class:0->106,level:0->3"));
             });
  EXPECT_THAT(outcome.err, HasSubstr("= 0, sl 0 set to 3, traffic_class 0 set to 106\n"));
  const std::vector<Json> edits = EventsIn(log, "set");
  ASSERT_EQ(edits.size(), 2) << "one of each kind, for two QPs";
  EXPECT_EQ(std::tuple(edits[1]["key"], edits[1]["asked"], edits[1]["used"], edits[1]["device"]),
            std::tuple("rdma.set.traffic_class", 0, 106, "rxe0"));
  EXPECT_EQ(EventsIn(log, "begin").at(0)["used"]["traffic_class"], 106);
}

TEST_P(SetPaths, AuditAndObserveModesChangeNothingAndLogWhatTheyWould) {
  for (const std::string mode : {"audit", "observe"}) {
    const Log log;
    const std::string rules = "rdma = { traffic_classes = 106, set.traffic_class = 106 }\n";
    const Outcome outcome = Confined("mode = '" + mode + "'\n" + rules + log.Keys(),
                                     [] { EXPECT_EQ(ClassOf(Loopback().sender), 0); });
    if (!IsOuter()) continue;
    EXPECT_EQ(outcome.Messages().size(), mode == "audit" ? 1 : 0) << outcome;
    const std::vector<Json> edits = EventsIn(log, "set");
    ASSERT_EQ(edits.size(), 1) << mode;
    EXPECT_EQ(std::pair(edits[0]["used"], edits[0]["would_use"]), std::pair(Json(0), Json(106)));
    const Scratch folder;
    const auto check = [&](const std::string& policy) {
      return Rdmashim({"check", folder.Write("policy.toml", policy), "--against", log.path()})
          .status;
    };
    EXPECT_EQ(check(rules), 0);
    EXPECT_EQ(check("rdma.traffic_classes = 106"), 1);
  }
}

TEST_P(SetPaths, ApplyChangesLaterConnectionsAndNamesThoseThatKeepTheirs) {
  const Outside outside;
  Confined("rdma.set.traffic_class = { 0 = 106 }", [] {
    Loopback pair;
    EXPECT_EQ(ConnectAsking(pair, 192), 192);
    const std::string next = "rdma.set.traffic_class = { 0 = 32 }";
    const Json report = Json::parse(Outside::Apply(next, {"--json", "--dry-run"}).out);
    ASSERT_EQ(report["old_paths"].size(), 2);
    EXPECT_EQ(report["old_paths"][0]["rule"], "rdma.set.traffic_class");
    EXPECT_THAT(report["cut"], IsEmpty());
    const Outcome outcome = Outside::Apply(next);
    EXPECT_EQ(outcome.status, 0);
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("These connections keep"), HasSubstr("class:0->106")));
    EXPECT_EQ(ClassOf(pair.sender), 106);
    EXPECT_EQ(pair.RoundTrip("goes on"), "goes on");
    EXPECT_EQ(ConnectAsking(pair, 0), 32);
    EXPECT_EQ(Json::parse(Outside::Apply("", {"--json"}).out)["old_paths"].size(), 3);
  });
}

}  // namespace
}  // namespace rdmashim::test
