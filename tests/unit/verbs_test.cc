#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_cm.h>

#include <set>

#include "tests/unit/wire.h"
#include "verbs/describe.h"
#include "verbs/layout.h"
#include "verbs/legacy.h"
#include "verbs/table.h"

namespace rdmashim::verbs {
namespace {

using test::Wire;

TEST(Tables, HaveEveryLegacyCommandThatTheKernelImplements) {
  const std::set<uint32_t> never_implemented = {
      IB_USER_VERBS_CMD_MODIFY_AH, IB_USER_VERBS_CMD_QUERY_AH, IB_USER_VERBS_CMD_REG_SMR,
      IB_USER_VERBS_CMD_QUERY_MR,  IB_USER_VERBS_CMD_BIND_MW,  IB_USER_VERBS_CMD_PEEK_CQ};
  for (uint32_t number = 0; number <= IB_USER_VERBS_CMD_OPEN_QP; ++number) {
    EXPECT_EQ(FindCommand(LegacyKey(number)) == nullptr, never_implemented.contains(number))
        << number;
  }
  for (uint32_t number = IB_USER_VERBS_EX_CMD_CREATE_FLOW; number <= IB_USER_VERBS_EX_CMD_MODIFY_CQ;
       ++number) {
    EXPECT_NE(FindCommand(LegacyKey(IB_USER_VERBS_CMD_FLAG_EXTENDED | number)), nullptr) << number;
  }
  for (uint32_t number = 0; number <= RDMA_USER_CM_CMD_JOIN_MCAST; ++number) {
    EXPECT_EQ(FindCommand(CmKey(number)) == nullptr, number == RDMA_USER_CM_CMD_GET_OPTION)
        << number;
  }
}

TEST(Tables, DeclareEachAttributeOnceAndEachMemberInsideAnInput) {
  for (const Command& command : AllCommands()) {
    std::set<uint16_t> seen;
    std::set<uint16_t> inputs = {UVERBS_ATTR_CORE_IN};
    for (const Param& param : command.params) {
      if (param.kind == Kind::kMember) continue;
      EXPECT_TRUE(seen.insert(param.attr).second) << command.name.c_str() << " " << param.attr;
      if (param.kind == Kind::kIn) inputs.insert(param.attr);
    }
    for (const Param& param : command.params) {
      EXPECT_TRUE(param.kind != Kind::kMember || inputs.contains(param.attr))
          << command.name.c_str();
    }
  }
}

// A program could put an input in the place of any other. The kernel declares these optional.
TEST(Tables, LeaveOnlyMandatoryOutputsInTheTail) {
  const auto whole_outputs_in_tail = [](const Builder& ioctl) {
    const Wire wire(ioctl);
    std::array<std::byte, 1024> head{};
    WriteHead(wire.request, head, 0);
    const size_t sealed = HeaderToBoundary(wire.request);
    const auto header = Load<IoctlHeader>(head, head.size() - sealed);
    return wire.error ? -wire.error.error
                      : static_cast<int>((header.length - sealed) / sizeof(ib_uverbs_attr));
  };
  const auto with = [](Builder ioctl, std::initializer_list<uint16_t> outputs) {
    for (const uint16_t id : outputs) ioctl.Add(id, 64, 0);
    return ioctl;
  };
  const auto legacy = [&](uint32_t number) {
    return with(Builder::Legacy(RDMA_DRIVER_MLX5, number).Constant(UVERBS_ATTR_CORE_IN, 0),
                {UVERBS_ATTR_CORE_OUT, UVERBS_ATTR_UHW_OUT});
  };
  EXPECT_EQ(whole_outputs_in_tail(legacy(IB_USER_VERBS_CMD_ALLOC_PD)), 1);
  EXPECT_EQ(whole_outputs_in_tail(legacy(IB_USER_VERBS_CMD_DEREG_MR)), 0);
  EXPECT_EQ(whole_outputs_in_tail(
                legacy(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_CQ)),
            0);
  const Builder region(RDMA_DRIVER_MLX5, UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR);
  EXPECT_EQ(whole_outputs_in_tail(with(region, {UVERBS_ATTR_QUERY_MR_RESP_IOVA})), 0);
  const Builder srq =
      with({RDMA_DRIVER_MLX5, UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE},
           {UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM});
  EXPECT_EQ(whole_outputs_in_tail(srq), 1);
  EXPECT_EQ(whole_outputs_in_tail(with(srq, {UVERBS_ATTR_UHW_OUT})), -EPROTONOSUPPORT);
}

TEST(Tables, SealEveryInputThatARuleReads) {
  std::vector<std::string> unsealed;
  for (const Command& command : AllCommands()) {
    for (const Param& param : command.params) {
      // These have no default, or say only whether a command is a probe.
      constexpr std::array kAbsentIfAbsent = {Role::kInbox, Role::kBuffer, Role::kQueue,
                                              Role::kUsesRaw, Role::kDepth};
      if (std::ranges::count(kAbsentIfAbsent, param.role) != 0) continue;
      if (param.kind == Kind::kIn && param.role != Role::kNone && !param.zero_if_absent) {
        unsealed.push_back(std::string(command.name.view()) + " " + param.name.c_str());
      }
    }
  }
  // It has no default either.
  EXPECT_THAT(unsealed, testing::ElementsAre("REG_MR addr"));
}

Kind KindOf(uint16_t object, uint16_t method, uint16_t attr) {
  Builder ioctl(RDMA_DRIVER_MLX5, object, method);
  const Wire wire(ioctl.Handle(attr, 0));
  EXPECT_FALSE(wire.error) << object << " " << method << " " << attr;
  return wire.error ? Kind::kMember : wire.request.FindAttribute(attr)->kind;
}

// The vendor table spells ids as numbers. These are the ones that this machine's headers can check.
TEST(Tables, Mlx5IdsAreTheKernelsOwn) {
  const auto uar = [](uint16_t attr) {
    return KindOf(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, attr);
  };
  EXPECT_EQ(uar(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE), Kind::kNew);
  EXPECT_EQ(uar(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE), Kind::kIn);
  EXPECT_EQ(uar(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID), Kind::kOut);
  const auto umem = [](uint16_t attr) {
    return KindOf(MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG, attr);
  };
  EXPECT_EQ(umem(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID), Kind::kOut);
  EXPECT_EQ(umem(MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP), Kind::kIn);
  EXPECT_EQ(KindOf(MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER, MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT),
            Kind::kOut);
  EXPECT_EQ(KindOf(UVERBS_OBJECT_DEVICE, MLX5_IB_METHOD_QUERY_PORT, MLX5_IB_ATTR_QUERY_PORT),
            Kind::kOut);
  EXPECT_EQ(KindOf(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC, MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE),
            Kind::kIn);
  EXPECT_EQ(
      KindOf(UVERBS_OBJECT_FLOW, MLX5_IB_METHOD_CREATE_FLOW, MLX5_IB_ATTR_CREATE_FLOW_MATCHER),
      Kind::kHandle);
}

TEST(Decode, VendorsIdsMeanDifferentThings) {
  const auto name = [](uint32_t driver) -> std::string {
    const Wire wire(Builder(driver, kVendor, kVendor));
    return wire.error ? "unknown" : wire.request.command->name.c_str();
  };
  EXPECT_EQ(name(RDMA_DRIVER_MLX5), "MLX5_DEVX_OTHER");
  EXPECT_EQ(name(RDMA_DRIVER_BNXT_RE), "BNXT_RE_ALLOC_PAGE");
  EXPECT_EQ(name(RDMA_DRIVER_EFA), "unknown");
  EXPECT_EQ(
      Wire(Builder(RDMA_DRIVER_HFI1, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)).error.error,
      EINVAL);
  EXPECT_EQ(Wire(Builder(RDMA_DRIVER_MLX5 + 256, kVendor, kVendor)).error.error, EINVAL);
}

TEST(Decode, LibibverbsFirstProbeIsAnsweredInSilence) {
  const Wire wire(Builder::Legacy(RDMA_DRIVER_RXE, IB_USER_VERBS_CMD_QUERY_DEVICE));
  EXPECT_EQ(wire.error.error, ENOSPC);
  EXPECT_EQ(wire.error.reason, nullptr);
}

TEST(Decode, AnUnknownAttributeIsDroppedOnlyIfOptional) {
  Builder ioctl(RDMA_DRIVER_RXE, UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY);
  ioctl.Handle(0, 5).Add(9, 100, 0x1234);
  EXPECT_EQ(Wire(ioctl).error.error, EPROTONOSUPPORT);
  ioctl.attrs[1].flags = 0;
  const Wire wire(ioctl);
  ASSERT_FALSE(wire.error);
  EXPECT_EQ(wire.request.attributes.size(), 1);
}

TEST(Decode, AMadeUpIdIsNotTakenForAKnownOneWithTheSameHash) {
  constexpr uint16_t kMadeUp = 32;
  static_assert(HashAttribute(kMadeUp) == HashAttribute(UVERBS_ATTR_DESTROY_PD_HANDLE));
  Builder ioctl(RDMA_DRIVER_RXE, UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY);
  ioctl.Handle(UVERBS_ATTR_DESTROY_PD_HANDLE, 5).Handle(kMadeUp, 6);
  EXPECT_EQ(Wire(ioctl).error.error, EPROTONOSUPPORT);
  ioctl.attrs[1].flags = 0;
  const Wire wire(ioctl);
  ASSERT_FALSE(wire.error);
  EXPECT_EQ(wire.request.Number(Role::kHandle), 5);
  EXPECT_EQ(wire.request.FindAttribute(kMadeUp), nullptr);
}

TEST(Decode, NeverReadsPastATruncatedRequest) {
  const Wire whole = test::Legacy(IB_USER_VERBS_CMD_REG_MR, ib_uverbs_reg_mr{});
  ASSERT_FALSE(whole.error);
  for (size_t size = 0; size < whole.used().size(); ++size) {
    Request request;
    EXPECT_TRUE(DecodeVerbs(whole.used().first(size), request)) << size;
  }
}

TEST(Decode, AnAbsentInputThatThePolicyReadsIsSpelledOut) {
  const Wire wire(Builder(RDMA_DRIVER_RXE, UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR));
  const Attribute* access = wire.request.FindAttribute(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS);
  ASSERT_NE(access, nullptr);
  EXPECT_EQ(access->wire.len, 4);
  EXPECT_EQ(wire.request.Number(Role::kAccess), 0);
}

TEST(Decode, OnlyRxesEmptyPostIsASharedDoorbell) {
  const auto shared = [](uint32_t driver, uint32_t requests) {
    ib_uverbs_post_send post{};
    post.wr_count = requests;
    return IsSharedDoorbell(test::Legacy(IB_USER_VERBS_CMD_POST_SEND, post, driver).request);
  };
  EXPECT_TRUE(shared(RDMA_DRIVER_RXE, 0));
  EXPECT_FALSE(shared(RDMA_DRIVER_SIW, 0));
  EXPECT_FALSE(shared(RDMA_DRIVER_RXE, 1));
}

TEST(Layout, PutsEveryInputAndItsPayloadBeforeTheBoundary) {
  ib_uverbs_reg_mr command{};
  command.length = 0x1122;
  const Wire wire = test::Legacy(IB_USER_VERBS_CMD_REG_MR, command);
  std::vector<std::byte> area(4096);
  constexpr uintptr_t kBoundary = 0x50000;
  WriteHead(wire.request, area, kBoundary);

  const size_t start = area.size() - HeaderToBoundary(wire.request);
  EXPECT_EQ(Load<IoctlHeader>(area, start).num_attrs, 4);
  std::vector<uint16_t> ids;
  for (size_t at = start + sizeof(IoctlHeader); at < area.size(); at += sizeof(ib_uverbs_attr)) {
    const auto attr = Load<ib_uverbs_attr>(area, at);
    ids.push_back(attr.attr_id);
    if (attr.attr_id != UVERBS_ATTR_CORE_IN) continue;
    EXPECT_EQ(Load<ib_uverbs_reg_mr>(area, area.size() - (kBoundary - attr.data)).length, 0x1122);
  }
  EXPECT_THAT(ids,
              testing::ElementsAre(UVERBS_ATTR_WRITE_CMD, UVERBS_ATTR_CORE_IN, UVERBS_ATTR_UHW_IN));
}

TEST(ConvertWrite, SplitsOffTheVendorsPayloadsInBothDirections) {
  const struct {
    ib_uverbs_cmd_hdr header = {IB_USER_VERBS_CMD_ALLOC_PD, 8, 3};
    uint64_t response = 0x1000;
    std::array<uint64_t, 2> payload = {1, 2};
  } written;
  Builder ioctl(0, 0, 0);
  ASSERT_FALSE(ConvertWrite(BytesOf(written), RDMA_DRIVER_EFA, ioctl));
  const Wire wire(ioctl);
  ASSERT_FALSE(wire.error);
  EXPECT_EQ(Load<uint64_t>(wire.request.FindAttribute(UVERBS_ATTR_UHW_IN)->bytes(), 8), 2);
  EXPECT_EQ(wire.request.FindAttribute(UVERBS_ATTR_CORE_OUT)->wire.len, 4);
  EXPECT_EQ(wire.request.FindAttribute(UVERBS_ATTR_UHW_OUT)->wire.data, 0x1004);
  EXPECT_EQ(wire.request.FindAttribute(UVERBS_ATTR_UHW_OUT)->wire.len, 8);
}

TEST(Describe, ShowsOnlyWhatTheMaskSelects) {
  ib_uverbs_modify_qp command{};
  command.qp_handle = 3;
  command.attr_mask = kQpState | kQpAccessFlags;
  command.qp_state = 1;
  command.qp_access_flags = kAccessRemoteRead | 1U << 30;
  command.qkey = 9;
  Text text;
  Describe(text, test::Legacy(IB_USER_VERBS_CMD_MODIFY_QP, command).request);
  EXPECT_EQ(text.view(),
            "modify_qp(qp_handle=3, attr_mask=0x9, qp_state=init, "
            "qp_access_flags=remote_read|0x40000000)");
}

}  // namespace
}  // namespace rdmashim::verbs
