// The stages of a command, each by itself, on a made-up /sys with the kinds of port that the guest
// lacks: InfiniBand and iWARP.
#include <arpa/inet.h>
#include <fcntl.h>
#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "base/fd_passing.h"
#include "broker/nvidia/gpu.h"
#include "broker/nvidia/gpu_needs.h"
#include "broker/rdma/answers.h"
#include "broker/rdma/cm_needs.h"
#include "broker/rdma/path_needs.h"
#include "broker/rdma/request_needs.h"
#include "broker/stages/quota.h"
#include "broker/stages/record.h"
#include "dmabuf/abi.h"
#include "dmabuf/export.h"
#include "nvidia/escapes.h"
#include "policy/reader.h"
#include "policy/types.h"
#include "tests/support/launch.h"
#include "tests/unit/wire.h"
#include "verbs/layout.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using policy::Needs;
using policy::Outcome;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Each need as "KEY VALUE".
std::vector<std::string> Listed(const Needs& needs) {
  std::vector<std::string> lines;
  for (const policy::Need& need : needs.list()) {
    lines.push_back(absl::StrCat(policy::NameOf(need.key), " ", policy::ValueOf(need),
                                 need.self ? " self" : "", need.probe ? " probe" : ""));
  }
  return lines;
}

test::Wire RegMr(uint32_t access) {
  ib_uverbs_reg_mr command{};
  command.start = 1 << 30;
  command.length = 8;
  command.access_flags = access;
  return test::Legacy(IB_USER_VERBS_CMD_REG_MR, command);
}

template <typename Command>
std::vector<std::byte> CmBytes(uint32_t number, const Command& command, verbs::Bytes option = {}) {
  std::vector<std::byte> bytes(sizeof(rdma_ucm_cmd_hdr) + sizeof command + option.size());
  verbs::Store(bytes, rdma_ucm_cmd_hdr{number, sizeof command, 0});
  verbs::Store(std::span(bytes).subspan(sizeof(rdma_ucm_cmd_hdr)), command);
  std::ranges::copy(option, bytes.end() - std::ssize(option));
  return bytes;
}

class Stages : public testing::Test {
 protected:
  static constexpr uint64_t kInfiniBandGuid = 1;
  static constexpr uint64_t kIwarpGuid = 2;

  Stages() {
    AddDevice("ib0", kInfiniBandGuid, "1: CA", "InfiniBand");
    AddDevice("iw0", kIwarpGuid, "4: RNIC", "Ethernet");
    for (const auto& [file, text] : {std::pair("1/lid", "0x7"),
                                     {"1/gids/0", "fe80::1"},
                                     {"1/pkeys/0", "0x8001"},
                                     {"2/pkeys/0", "0x8002"}}) {
      std::ignore = sys_.Write(absl::StrCat("class/infiniband/ib0/ports/", file), text);
    }
    Use("");
  }

  void Use(const std::string& text) {
    const policy::Policy policy = policy::ParsePolicy(text, "").value();
    const grant::Grant grant(policy::Layers(policy), {}, {}, sys_.path());
    config_.emplace(Config{grant, grant.layers.enforced().ToRequestRules()});
  }

  [[nodiscard]] NeedsContext context() const {
    return {config_->layers(), config_->rules, config_->grant.rdma, false};
  }
  [[nodiscard]] const grant::GrantedDevice& ib0() const { return config_->grant.rdma.initial()[0]; }
  [[nodiscard]] policy::Verdict Judged(const Needs& needs) const {
    return policy::Judge(config_->layers(), needs);
  }

  DecodedRequest Decoded(verbs::Bytes bytes, Decoder decoder = verbs::DecodeVerbs) {
    std::ranges::copy(bytes, call_.mailbox().request.begin());
    call_.mailbox().request_bytes = bytes.size();
    return Decode(call_.mailbox(), decoder);
  }

  Needs OfRequest(const DecodedRequest& decoded, bool proposed = false) const {
    return RequestNeeds(config_->rules, decoded, &ib0(), proposed);
  }

  test::Scratch sys_;
  std::optional<Config> config_;
  // No listener is behind it.
  const Call call_ = {std::make_shared<Listener>(UniqueFd()),
                      {gettid(), 1},
                      -1,
                      0,
                      Session::Create({audit::Identity::Of(getpid()), nullptr, 0}).value(),
                      0};

 private:
  void AddDevice(const std::string& name, uint64_t guid, const char* type, const char* link) {
    const std::string node = absl::StrCat("class/infiniband_verbs/uverbs", guid);
    const std::string device = "class/infiniband/" + name;
    std::ignore = sys_.Write(node + "/ibdev", name);
    std::ignore = sys_.Write(node + "/dev", absl::StrCat("231:", guid));
    std::ignore = sys_.Write(device + "/node_guid", absl::StrCat(guid));
    std::ignore = sys_.Write(device + "/node_type", type);
    std::ignore = sys_.Write(device + "/ports/1/link_layer", link);
  }
};

TEST_F(Stages, DecodeKeepsItsOwnCopyAndBelievesNoLength) {
  const DecodedRequest decoded = Decoded(RegMr(verbs::kAccessRemoteRead).used());
  std::ranges::copy(RegMr(verbs::kAccessRemoteWrite).used(), call_.mailbox().request.begin());
  EXPECT_EQ(decoded.request.Number(verbs::Role::kAccess), verbs::kAccessRemoteRead);
  call_.mailbox().request_bytes = UINT32_MAX;
  EXPECT_EQ(Decode(call_.mailbox(), verbs::DecodeVerbs).bytes.size(), protocol::kRequestBytes);
}

TEST_F(Stages, ARequestNeedsItsRightsAndItsDevice) {
  const DecodedRequest region = Decoded(RegMr(verbs::kAccessRemoteWrite).used());
  EXPECT_THAT(Listed(OfRequest(region)),
              ElementsAre("rdma.remote_access write", "rdma.devices ib0"));
  EXPECT_THAT(Listed(OfRequest(region, true)), ElementsAre("rdma.devices ib0"));
  const test::Wire pd = test::Legacy(IB_USER_VERBS_CMD_ALLOC_PD, uint64_t{0});
  EXPECT_THAT(Listed(OfRequest(Decoded(pd.used()))), ElementsAre("rdma.devices ib0 probe"));

  const verbs::Builder unknown(RDMA_DRIVER_RXE, UVERBS_OBJECT_QP, 9);
  const Needs malformed = OfRequest(Decoded(verbs::BytesOf(unknown)));
  EXPECT_EQ(Judged(malformed).error, -EPROTONOSUPPORT);
  EXPECT_THAT(std::string(malformed.violation()), HasSubstr("unknown object and method"));
}

TEST_F(Stages, ARequestRunsOnlyByItsOwnRoute) {
  const test::Wire region = RegMr(0);
  const test::Wire destroy = test::Legacy(IB_USER_VERBS_CMD_DEALLOC_PD, uint32_t{0});
  const auto sealed = [&](const test::Wire& wire, size_t slot) {
    const uintptr_t address = protocol::TailAddress(0) - verbs::HeaderToBoundary(wire.request);
    return Judged(SealedRouteNeeds(wire.request, address, slot)).error;
  };
  EXPECT_EQ(sealed(region, 0), 0);
  EXPECT_EQ(sealed(region, 1), -EACCES);
  EXPECT_EQ(sealed(destroy, 0), -EACCES);
  EXPECT_EQ(Judged(BrokerRouteNeeds(destroy.request, RDMA_DRIVER_RXE, gettid())).error, 0);
  EXPECT_EQ(Judged(BrokerRouteNeeds(region.request, RDMA_DRIVER_RXE, gettid())).error, -EACCES);
  EXPECT_EQ(Judged(BrokerRouteNeeds(destroy.request, RDMA_DRIVER_MLX5, gettid())).error, -EINVAL);
}

TEST_F(Stages, ADcQpWithNoPeerNeedsNoSourceOrClassThatItLeavesAtZero) {
  ib_uverbs_modify_qp command{};
  command.attr_mask = verbs::kQpAv;
  command.dest.port_num = command.dest.is_global = 1;
  const auto runs = [&](const char* types) {
    Use(absl::StrCat("rdma = {sources = '10.0.0.1', traffic_classes = 106, qp_types = ", types,
                     "}"));
    const test::Wire wire = test::Legacy(IB_USER_VERBS_CMD_MODIFY_QP, command);
    return Judged(PathNeeds(context(), wire.request, ib0())).runs();
  };
  EXPECT_TRUE(runs("'driver'"));
  EXPECT_FALSE(runs("'rc'"));
  for (uint8_t* field :
       {&command.dest.sgid_index, &command.dest.traffic_class, &command.dest.dgid[15]}) {
    *field = 1;
    EXPECT_FALSE(runs("'driver'"));
    *field = 0;
  }
}

TEST_F(Stages, AnSrqsBuffersAreJudgedAsACqsAre) {
  Use("gpu.dmabuf = false");
  for (const uint16_t id : {uint16_t{14}, uint16_t{verbs::kVendor + 2}}) {
    for (const bool of_address : {true, false}) {
      const verbs::BufferDescriptor buffer = {of_address ? 1U : 0U, 5, 0, 1 << 30, 4096};
      const test::Wire wire(
          verbs::Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE)
              .In(id, verbs::BytesOf(buffer)));
      const DecodedRequest decoded = Decoded(wire.used());
      EXPECT_EQ(Judged(OfRequest(decoded)).error, of_address ? 0 : -EOPNOTSUPP) << id;
    }
  }
}

TEST_F(Stages, OnInfiniBandAPathNeedsItsLidAndBeyondTheSubnetItsGid) {
  Use("rdma = {peers = 'self', pkeys = 1}");
  ib_uverbs_modify_qp command{};
  const auto needs = [&] {
    return Listed(
        PathNeeds(context(), test::Legacy(IB_USER_VERBS_CMD_MODIFY_QP, command).request, ib0()));
  };
  command.attr_mask = 1 << 7;  // IB_QP_AV
  command.dest.port_num = 1;
  command.dest.dlid = 7;
  EXPECT_THAT(needs(), ElementsAre("rdma.peers lid:7 self", "rdma.service_levels 0"));
  command.dest.dlid = 8;
  command.dest.is_global = 1;
  inet_pton(AF_INET6, "fe80::9", command.dest.dgid);
  EXPECT_THAT(needs(), ElementsAre("rdma.peers lid:8", "rdma.sources fe80::1",
                                   "rdma.traffic_classes 0", "rdma.service_levels 0"));
  inet_pton(AF_INET6, "fd00::9", command.dest.dgid);
  EXPECT_THAT(needs(), testing::IsSupersetOf({"rdma.peers lid:8", "rdma.peers fd00::9"}));
  command.attr_mask = 1 << 4;  // IB_QP_PKEY_INDEX
  EXPECT_THAT(needs(), testing::UnorderedElementsAre("rdma.pkeys 0x8001", "rdma.pkeys 0x8002"));
}

// A stand-in for the kernel's rdma_cm, with one id, which is on the device with this GUID.
struct OneId : CmFacts {
  explicit OneId(uint64_t guid) {
    id.node_guid = htobe64(guid);
    id.port_num = 1;
    id.pkey = htobe16(0x8003);
  }
  Result Query(uint32_t /*id*/, CmAddresses& addresses) const override {
    addresses = id;
    return 0;
  }
  Result TryBind(verbs::Bytes /*sockaddr*/, CmAddresses& /*addresses*/) const override {
    return -EADDRNOTAVAIL;
  }
  [[nodiscard]] bool HasTypeOfService(uint32_t /*id*/) const override { return has_tos; }
  [[nodiscard]] bool OwnsQp(const CmAddresses& /*id*/, uint32_t qp) const override {
    return qp == 5;
  }
  [[nodiscard]] bool OnlyBrokerMayBindLowPorts() const override { return true; }

  [[nodiscard]] bool CallerSharesNetwork() const override { return true; }

  [[nodiscard]] std::vector<std::vector<std::byte>> LocalAddresses(int /*family*/) const override {
    return {};
  }

  CmAddresses id{};
  bool has_tos = false;
};

TEST_F(Stages, AnIwarpConnectionNeedsItsOwnQpAndAClass) {
  OneId facts(kIwarpGuid);
  const auto connect = [&](uint32_t qp) {
    rdma_ucm_connect command{};
    command.conn_param.qp_num = qp;
    return CmNeeds(context(), facts,
                   Decoded(CmBytes(RDMA_USER_CM_CMD_CONNECT, command), verbs::DecodeCm).request);
  };
  EXPECT_THAT(Listed(connect(5)), ElementsAre("rdma.devices iw0", "rdma.traffic_classes 0"));
  facts.has_tos = true;
  EXPECT_THAT(Listed(connect(6)), ElementsAre("rdma.devices iw0", "foreign_qp 6"));
  facts.id.port_num = 0;
  EXPECT_EQ(Judged(connect(5)).error, -EINVAL) << "it could yet get any device";
}

TEST_F(Stages, AnInfiniBandIdNeedsItsPartitionAndARouteThatIsSetNeedsItsPath) {
  Use("rdma = {peers = [], pkeys = []}");
  const OneId facts(kInfiniBandGuid);
  EXPECT_THAT(Listed(CmIdNeeds(context(), facts, facts.id)),
              ElementsAre("rdma.devices ib0", "rdma.pkeys 0x8003"));

  // The path record's DLID, P_Key and service level are big-endian, at bytes 40, 50 and 52.
  ib_path_rec_data route{};
  route.path_rec[10] = htobe32(9 << 16);
  route.path_rec[12] = htobe32(0x8004);
  route.path_rec[13] = htobe32(3 << 16);
  const rdma_ucm_set_option command = {0, 0, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, sizeof route};
  const DecodedRequest decoded = Decoded(
      CmBytes(RDMA_USER_CM_CMD_SET_OPTION, command, verbs::BytesOf(route)), verbs::DecodeCm);
  EXPECT_THAT(
      Listed(CmNeeds(context(), facts, decoded.request)),
      testing::IsSupersetOf({"rdma.peers lid:9", "rdma.service_levels 3", "rdma.pkeys 0x8004"}));
}

TEST_F(Stages, AGpuIoctlNeedsItsRowsCapabilityAndMustComeFromTheShim) {
  Use("gpu.capabilities = 'compute'");
  constexpr unsigned kDriver = 580;
  const GpuIoctl control = DecodeGpuIoctl(nvidia::kControlRequest, kDriver);
  const auto error = [&](const GpuIoctl& ioctl, bool on_nvidia_fd = false) {
    return Judged(GpuIoctlNeeds(config_->layers(), ioctl, on_nvidia_fd)).error;
  };
  EXPECT_EQ(error(WithSubcommand(control, 0x201, kDriver)), 0);
  EXPECT_EQ(error(WithSubcommand(control, 0x20800122, kDriver)), -kSubcommandError);
  EXPECT_EQ(error(WithSubcommand(control, 0x7777, kDriver)), -kSubcommandError);
  EXPECT_EQ(error(control, true), -EACCES);
  EXPECT_EQ(error(control), 0) << "another driver's";
  EXPECT_EQ(error(DecodeGpuIoctl(nvidia::EscapeRequest(0xd9, 2608), kDriver)), -EACCES);
  EXPECT_EQ(error(DecodeGpuIoctl(200, kDriver)), -ENOSYS);

  Use("gpu = {capabilities = 'compute', extra_controls = [0x7777, 0x20800122]}");
  EXPECT_EQ(error(WithSubcommand(control, 0x7777, kDriver)), 0);
  EXPECT_EQ(error(WithSubcommand(control, 0x20800122, kDriver)), -kSubcommandError)
      << "a row that the tables have still needs its capability";
}

TEST_F(Stages, AnExportNeedsAGrantedGpuAndTheProgramsOwnClient) {
  grant::GpuNode node = {
      {nvidia::NodeKind::kGpu, 0, ""}, false, policy::Need{.key = Key::kGpuDevices}};
  EXPECT_TRUE(Judged(ExportNeeds(config_->layers(), node)).runs());
  node.need->refused_by = 1;
  EXPECT_TRUE(Judged(ExportNeeds(config_->layers(), node)).refused());
  EXPECT_EQ(Judged(ExportNeeds(config_->layers(), std::nullopt)).error, -EINVAL);

  const nvidia::Escape& escape = *nvidia::FindEscape(nvidia::EscapeRequest(0xd9, 2608));
  std::vector<std::byte> argument(escape.size);
  const dmabuf::Exported exported = dmabuf::Export(escape, {}, argument);
  EXPECT_EQ(exported.status, nvidia::kInvalidClient);
  EXPECT_THAT(exported.refusal, HasSubstr("program's own memory"));
}

TEST_F(Stages, TheFirstUnmetNeedDecidesAndAuditModeRefusesOnlyByFixedRules) {
  Needs needs;
  needs.Add({.key = Key::kDevx, .value = policy::kDevxUnvetted, .probe = true});
  needs.Add({.key = Key::kFlowSteering});
  needs.Add({.key = Key::kQpTypes, .value = policy::kRawPacket});
  needs.Fail(-E2BIG);
  EXPECT_EQ(Judged(needs).cause.key, Key::kDevx);
  EXPECT_EQ(Judged(needs).error, -EOPNOTSUPP);

  Use("mode = 'audit'");
  EXPECT_EQ(Judged(needs).outcome, Outcome::kWouldRefuse);
  EXPECT_EQ(Judged(needs).cause.key, Key::kFlowSteering) << "a probe is no refusal";
  EXPECT_EQ(Judged(needs).error, -E2BIG);
  needs.Add(policy::Violation{EBUSY, "why"});
  EXPECT_TRUE(Judged(needs).refused());
  EXPECT_EQ(Judged(needs).error, -EBUSY);
}

TEST_F(Stages, TheGrantDecidesOfADeviceWhateverItIsCalledNow) {
  Use("rdma.devices = 'ib*'");
  grant::GrantedDevice device = ib0();
  for (const bool granted : {true, false}) {
    device.name = granted ? "renamed" : "ib1";
    device.refused_by = granted ? 0 : 1;
    Needs needs;
    needs.Add(DeviceNeed(device));
    EXPECT_EQ(Judged(needs).runs(), granted);
  }
}

TEST_F(Stages, OnlyACommandWithinItsLimitsIsCharged) {
  Use("rdma.limits.mrs = 1");
  Ledger ledger(config_->layers(), false);
  EventLoop loop;
  History history;
  Sessions sessions(loop, history);
  const Quota quota(config_->layers(), ledger, sessions, false);
  const test::Wire region = RegMr(0);
  for (const char* level : {"rdma.limits.mrs 1", "rdma.limits.mrs 2", "rdma.limits.mrs 2"}) {
    EXPECT_THAT(Listed(quota.Charge(quota.CostOf(region.request), call_.notification)),
                ElementsAre(level));
  }
  EXPECT_FALSE(
      ledger.Counts(quota.CostOf(test::Legacy(IB_USER_VERBS_CMD_ALLOC_PD, uint64_t{0}).request)));
}

TEST_F(Stages, AnAnswerShowsTheLimitsUnlessInAuditMode) {
  const test::Wire query = test::Legacy(IB_USER_VERBS_CMD_QUERY_DEVICE, uint64_t{0});
  for (const auto& [mode, shown] : {std::pair("enforce", 3), {"audit", 100}}) {
    Use(absl::StrCat("rdma.limits.qps = 3\nmode = '", mode, "'"));
    std::vector<std::byte> outputs(verbs::OutputBytes(query.request));
    ib_uverbs_query_device_resp answer{};
    answer.max_qp = 100;
    verbs::Store(outputs, answer);
    EditAnswer(context(), query.request, outputs);
    EXPECT_EQ(verbs::Load<ib_uverbs_query_device_resp>(outputs).max_qp, shown);
  }
}

TEST_F(Stages, ARefusalIsRecordedAndAProbeOrAnAllowedCommandIsNot) {
  const std::string log = sys_.path() + "/log";
  Use("rdma.remote_access = 'read'\naudit.file = '" + log + "'");
  audit::Auditor auditor("id", "hash", audit::OpenAuditLog(config_->layers().settings()).value(),
                         config_->layers().settings());
  const Recorder recorder(*config_, auditor);
  const auto record = [&](const DecodedRequest& decoded, Needs needs) {
    const policy::Verdict verdict = Judged(needs);
    recorder.Record(call_, std::move(needs), verdict, [&] { return Describe(decoded); });
  };
  const DecodedRequest allowed = Decoded(RegMr(verbs::kAccessRemoteRead).used());
  record(allowed, OfRequest(allowed));
  Needs probe;
  probe.Add({.key = Key::kDevx, .value = 1, .probe = true});
  record(allowed, std::move(probe));
  EXPECT_THAT(test::ReadFile(log), IsEmpty());

  const DecodedRequest refused = Decoded(RegMr(verbs::kAccessRemoteWrite).used());
  call_.mailbox().refused_early = 99;
  record(refused, OfRequest(refused));
  EXPECT_THAT(call_.mailbox().message.data(), HasSubstr("refused reg_mr("));
  const Json line = Json::parse(test::ReadFile(log));
  EXPECT_EQ(line["rule"], "rdma.remote_access");
  EXPECT_EQ(line["device"], "ib0");
  EXPECT_EQ(line["count"], 1) << "the program's own count must not reach the log";
}

TEST_F(Stages, AnOwnAddressThatSourcesWithholdsIsNotSelf) {
  const policy::Need peer = policy::ParseNeed("rdma.peers", "192.0.2.1").value();
  for (const bool listed : {true, false}) {
    Use(absl::StrCat("rdma = {peers = 'self', sources = '192.0.2.", listed ? 1 : 2, "'}"));
    EXPECT_EQ(Judged(PeerNeeds(context(), peer, [] { return true; })).runs(), listed);
  }
}

// Requests are read from it, so with any other file the broker would judge what the program likes.
TEST_F(Stages, OnlyItsOwnMemoryIsTakenFromAProcess) {
  audit::Auditor auditor("id", "hash", std::nullopt, {});
  for (const auto& [path, result] :
       {std::pair("/proc/self/maps", -EACCES), {"/proc/self/mem", 0}}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    call_.session->slot(0).fd_socket = UniqueFd(ends[0]);
    SendWithFd(UniqueFd(ends[1]).get(), "", 1, UniqueFd(open(path, O_RDONLY)).get());
    EXPECT_EQ(ReceiveMemory(call_, Recorder(*config_, auditor)), result) << path;
  }
}

}  // namespace
}  // namespace rdmashim::broker
