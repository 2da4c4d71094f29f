// What libraries try only to look around is refused in silence, and is not learnt.
#include "tests/guest/devx.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"
#include "tests/guest/standin.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

RDMASHIM_USER_SUITE(Probes);

Words ListEndpoints() { return {"fi_info", "-p", "verbs"}; }

Launch Learning(const std::string& file) {
  return {.argv = {Built("rdmashim"), "learn", "-o", file, "--"}, .mode = Mode::kNative};
}

TEST_P(Probes, LibfabricsQpsAreRefusedInSilenceAndARealOneIsNot) {
  const Launch native = {
      .argv = ListEndpoints(), .mode = Mode::kNative, .env = {"FI_PROVIDER=verbs"}};
  EXPECT_THAT(Execute(native).out, HasSubstr("FI_EP_DGRAM"));
  Launch confined = native;
  confined.mode = Mode::kPreload;
  confined.policy = "rdma.peers = 'self'";
  const Outcome listed = Execute(confined);
  EXPECT_THAT(listed.out, AllOf(HasSubstr("FI_EP_MSG"), Not(HasSubstr("FI_EP_DGRAM"))));
  EXPECT_THAT(listed.Messages(), IsEmpty());

  confined.argv = {"ibv_ud_pingpong", "-g", "1", "-r", "1"};
  EXPECT_THAT(Execute(confined).Messages(), Contains(HasSubstr("\"ud\" QPs would get round")));
  // librdmacm's endpoints are as small as libfabric's probes.
  confined.argv = {"rdma_client", "-s", kAddress0};
  confined.policy = "rdma.qp_types = 'ud'";
  EXPECT_THAT(Execute(confined).Messages(), Contains(HasSubstr("does not have \"rc\"")));
}

TEST_P(Probes, APolicyLearntFromLibfabricHasNoUdAndRunsItInSilence) {
  const Scratch folder;
  Launch launch = Learning(folder.path() + "/learnt.toml");
  launch.argv = Join(launch.argv, ListEndpoints());
  launch.env = {"FI_PROVIDER=verbs"};
  ASSERT_EQ(Execute(launch).status, 0);
  const std::string learnt = ReadFile(folder.path() + "/learnt.toml");
  EXPECT_THAT(learnt, testing::ContainsRegex("qp_types = .\"rc\"(, \"xrc\")?.\n"));
  const Outcome again = Execute({.argv = ListEndpoints(), .policy = learnt, .env = launch.env});
  EXPECT_THAT(again.out, HasSubstr("FI_EP_MSG"));
  EXPECT_THAT(again.Messages(), IsEmpty());
}

TEST_P(Probes, AQpThatGoesUnusedIsNotLearntNorIsItsDevice) {
  const Scratch folder;
  const std::string file = folder.path() + "/learnt.toml";
  Inside(Learning(file), [] {
    const auto make = [](const char* device, ibv_qp_type type) {
      ibv_pd* pd = ibv_alloc_pd(OpenDevice(device));
      return CreateQp(pd, ibv_create_cq(pd->context, 4, nullptr, nullptr, 0), type);
    };
    EXPECT_EQ(ibv_destroy_qp(make("rxe1", IBV_QPT_UD)), 0);
    EXPECT_EQ(make("rxe1", IBV_QPT_RAW_PACKET), nullptr);
    ibv_qp* used = make("rxe0", IBV_QPT_RC);
    EXPECT_EQ(MoveToInit(used) | ibv_destroy_qp(used), 0);
    EXPECT_NE(make("rxe0", IBV_QPT_UC), nullptr);  // it is kept, and so may be needed
  });
  if (!IsOuter()) return;
  EXPECT_THAT(ReadFile(file), AllOf(HasSubstr("qp_types = [\"rc\", \"uc\"]\n"),
                                    HasSubstr("devices = [\"rxe0\"]\n")));
}

TEST_P(Probes, UcxsFirmwareCommandsAreNeitherReportedNorLearnt) {
  const StandIns stand_ins;
  Box share;
  share.bytes[0] = 0x0b, share.bytes[1] = 0x16;
  Box reserve;
  reserve.bytes[0] = 0x0a, reserve.bytes[7] = 0x2c;
  const auto probe = [&] {
    ibv_context* context = OpenDevice(kStandInNic);
    std::ignore = Create(context, reserve);
    return General(context, share);
  };
  for (const char* policy : {"", "rdma.devx = false"}) {
    EXPECT_THAT(Confined(policy, [&] { EXPECT_EQ(probe(), EOPNOTSUPP); }).Messages(), IsEmpty());
  }
  const Outcome other = Confined("", [&] {
    ++share.bytes[1];
    probe();
  });
  const Scratch folder;
  Inside(Learning(folder.path() + "/learnt.toml"), probe);
  if (!IsOuter()) return;
  EXPECT_THAT(other.Messages(), Contains(HasSubstr("refused MLX5_DEVX_OTHER")));
  EXPECT_THAT(ReadFile(folder.path() + "/learnt.toml"), HasSubstr("devx = false"));
}

}  // namespace
}  // namespace rdmashim::test
