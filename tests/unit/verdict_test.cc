// Verdicts on requests that Soft-RoCE cannot carry out, in the forms that vendors' libraries send.
#include <gtest/gtest.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>

#include "policy/rules.h"
#include "tests/unit/wire.h"

namespace rdmashim::policy {
namespace {

using test::Legacy;
using test::Wire;
using verbs::Builder;

constexpr Key kNone = Key::kCount;

Key RuleFor(const Wire& wire, const RequestRules& rules = {}) {
  EXPECT_FALSE(wire.error);
  return wire.error ? Key::kProtocol : FirstRefused(rules, wire.request).value_or(Need{}).key;
}

TEST(Verdict, RemoteAccessCoversEveryFormOfRegistration) {
  RequestRules rules;
  rules.remote_access = verbs::kAccessRemoteRead;
  const std::array<std::pair<uint16_t, uint16_t>, 3> forms = {{
      {UVERBS_METHOD_REG_DMABUF_MR, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS},
      {UVERBS_METHOD_DM_MR_REG, UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS},
      {verbs::kMethodRegMr, 6},
  }};
  for (const auto& [method, attr] : forms) {
    for (const size_t width : {4, 8}) {
      const auto with = [&, method = method, attr = attr](uint64_t access) {
        return RuleFor(
            Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_MR, method).Add(attr, width, access)),
            rules);
      };
      EXPECT_EQ(with(verbs::kAccessRemoteRead), kNone);
      EXPECT_EQ(with(verbs::kAccessRemoteWrite), Key::kRemoteAccess);
      EXPECT_EQ(with(verbs::kAccessFlush), Key::kRemoteAccess);
    }
  }
}

TEST(Verdict, TheDefaultPolicyHasNoRawPacketsOrFlowSteering) {
  ib_uverbs_ex_create_qp qp{};
  const auto create = [&] {
    return RuleFor(Legacy(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP, qp));
  };
  qp.qp_type = IB_UVERBS_QPT_UD;
  EXPECT_EQ(create(), kNone);
  qp.create_flags = verbs::kQpCreateSourceQpn;
  EXPECT_EQ(create(), Key::kQpTypes);
  qp = {};
  qp.qp_type = IB_UVERBS_QPT_RAW_PACKET;
  EXPECT_EQ(create(), Key::kQpTypes);
  EXPECT_EQ(RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
                             .Constant(UVERBS_ATTR_CREATE_QP_TYPE, IB_UVERBS_QPT_RAW_PACKET))),
            Key::kQpTypes);
  EXPECT_EQ(RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE))),
            Key::kQpTypes);
  EXPECT_EQ(
      RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_FLOW, MLX5_IB_METHOD_CREATE_FLOW))),
      Key::kFlowSteering);
}

TEST(Verdict, Mlx5OpensWithoutDevxAndInSilence) {
  mlx5_ib_alloc_ucontext_req_v2 payload{};
  const auto open = [&](uint32_t driver) {
    const Wire wire(Builder(driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)
                        .In(UVERBS_ATTR_UHW_IN, verbs::BytesOf(payload)));
    return FirstRefused({.devx = 0}, wire.request);
  };
  EXPECT_FALSE(open(RDMA_DRIVER_MLX5));
  payload.flags = MLX5_IB_ALLOC_UCTX_DEVX;
  EXPECT_EQ(open(RDMA_DRIVER_MLX5).value().Error(), EOPNOTSUPP);
  EXPECT_TRUE(open(RDMA_DRIVER_MLX5).value().probe);
  EXPECT_FALSE(open(RDMA_DRIVER_EFA)) << "the same bytes mean something else there";

  const auto firmware = [](uint8_t opcode_high, uint8_t opcode_low) {
    const std::array<uint8_t, 16> command = {opcode_high, opcode_low};
    return RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER)
                            .In(MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, verbs::BytesOf(command))),
                   {.devx = 0});
  };
  EXPECT_EQ(firmware(0x01, 0x00), kNone) << "QUERY_HCA_CAP";
  EXPECT_EQ(firmware(0x00, 0x01), Key::kDevx);
  EXPECT_EQ(firmware(0x07, 0x62), Key::kDevx);
}

TEST(Verdict, AUmemsDmabufIsNotDroppedByAKernelThatLacksIt) {
  Builder ioctl(RDMA_DRIVER_MLX5, MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG);
  constexpr uint16_t kDmabufFd = verbs::kVendor + 6;
  ioctl.Handle(kDmabufFd, 5).attrs[0].flags = 0;
  EXPECT_EQ(Wire(ioctl).request.FindAttribute(kDmabufFd)->wire.flags, UVERBS_ATTR_F_MANDATORY);
}

TEST(Verdict, EveryAttributeThatNamesABufferIsJudged) {
  const RequestRules rules = {.dmabuf = false, .reserved_begin = 0x10000, .reserved_end = 0x20000};
  const Builder cq(RDMA_DRIVER_MLX5, UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE);
  const Builder qp = Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
                         .Constant(UVERBS_ATTR_CREATE_QP_TYPE, IB_UVERBS_QPT_RC);
  const Builder counter(RDMA_DRIVER_EFA, verbs::kObjectCompCntr, 0);
  for (const auto& [ioctl, id] : {std::pair<Builder, uint16_t>(cq, 12),
                                  {cq, 0x1003},
                                  {qp, 15},
                                  {qp, 16},
                                  {qp, 17},
                                  {qp, 0x1002},
                                  {counter, 0x1000},
                                  {counter, 0x1001}}) {
    const auto rule = [&rules, ioctl = ioctl, id = id](const verbs::BufferDescriptor& buffer) {
      return RuleFor(Wire(Builder(ioctl).In(id, verbs::BytesOf(buffer))), rules);
    };
    EXPECT_EQ(rule({0, 5, 0, 0, 1 << 20}), Key::kDmabuf) << id;
    EXPECT_EQ(rule({1, -1, 0, 0x8000, 0x8001}), Key::kWindow) << id;
    EXPECT_EQ(rule({1, -1, 0, 0x20000, 1 << 20}), kNone) << id;
  }
  EXPECT_EQ(RuleFor(Wire(Builder(cq).Handle(10, 5)), rules), Key::kDmabuf);
  EXPECT_EQ(RuleFor(Wire(Builder(cq).Constant(8, 0x10000)), rules), Key::kWindow);
}

TEST(Verdict, EfasServiceLevelIsReadInEachFormOfCreateQp) {
  std::array<uint8_t, 24> payload{};
  payload[18] = 8;
  const verbs::Bytes bytes = verbs::BytesOf(payload);
  const auto level = [](const Wire& wire) {
    return wire.request.Number(verbs::Role::kServiceLevel);
  };
  EXPECT_EQ(level(Wire(Builder(RDMA_DRIVER_EFA, UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
                           .In(UVERBS_ATTR_UHW_IN, bytes))),
            8);
  for (const uint32_t form : {uint32_t{IB_USER_VERBS_CMD_CREATE_QP},
                              IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP}) {
    EXPECT_EQ(level(Legacy(form, ib_uverbs_ex_create_qp{}, RDMA_DRIVER_EFA, bytes)), 8);
  }
}

TEST(Verdict, APayloadIsReadAsItsDriverWouldReadIt) {
  const RequestRules rules = {
      .qp_types = UINT32_MAX, .reserved_begin = 0x10000, .reserved_end = 0x20000};
  const auto create = [&](uint32_t driver, uint32_t mask, verbs::Bytes payload) {
    ib_uverbs_ex_create_qp command{};
    command.qp_type = IB_UVERBS_QPT_RAW_PACKET;
    command.comp_mask = mask;
    return RuleFor(Legacy(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP, command,
                          driver, payload),
                   rules);
  };
  mlx5_ib_create_qp_rss rss{};
  rss.rx_hash_function = 1;
  rss.rx_key_len = 40;
  EXPECT_EQ(create(RDMA_DRIVER_MLX5, IB_UVERBS_CREATE_QP_MASK_IND_TABLE, verbs::BytesOf(rss)),
            kNone);
  EXPECT_EQ(create(RDMA_DRIVER_MLX5, 0, verbs::BytesOf(rss)), Key::kWindow);
  mlx5_ib_create_qp raw{};
  raw.sq_buf_addr = rules.reserved_begin;
  EXPECT_EQ(create(RDMA_DRIVER_MLX5, 0, verbs::BytesOf(raw)), Key::kWindow);
  const std::array<std::byte, 16> zeros{};
  EXPECT_EQ(create(RDMA_DRIVER_MLX4, 0, zeros), kNone);
  EXPECT_EQ(create(RDMA_DRIVER_MLX4, 0, std::span(zeros).first(1)), Key::kWindow);
}

TEST(Verdict, NoRegistrationOverlapsTheWindow) {
  RequestRules rules;
  rules.reserved_begin = 0x10000;
  rules.reserved_end = 0x20000;
  const auto refused = [&](uint64_t start, uint64_t length, uint32_t access = 0) {
    ib_uverbs_reg_mr command{};
    command.start = start;
    command.length = length;
    command.access_flags = access;
    return RuleFor(Legacy(IB_USER_VERBS_CMD_REG_MR, command), rules) == Key::kWindow;
  };
  EXPECT_FALSE(refused(0xf000, 0x1000));
  EXPECT_TRUE(refused(0xf000, 0x1001));
  EXPECT_TRUE(refused(0x1ffff, 1));
  EXPECT_FALSE(refused(0x20000, 1));
  EXPECT_TRUE(refused(0, UINT64_MAX));
  EXPECT_TRUE(refused(0x10000, 1, verbs::kAccessOnDemand));
  EXPECT_FALSE(refused(0, UINT64_MAX, verbs::kAccessOnDemand)) << "implicit on-demand paging";
}

TEST(Verdict, Mlx5sDcBitsOverrideTheQpTypeInEveryForm) {
  RequestRules rc_only;
  rc_only.qp_types = kRc;
  for (const uint32_t flags :
       {0, +MLX5_QP_FLAG_SCATTER_CQE, +MLX5_QP_FLAG_TYPE_DCI, +MLX5_QP_FLAG_TYPE_DCT}) {
    mlx5_ib_create_qp vendor{};
    vendor.flags = flags;
    const verbs::Bytes payload = verbs::BytesOf(vendor);
    ib_uverbs_create_qp plain{};
    ib_uverbs_ex_create_qp extended{};
    plain.qp_type = extended.qp_type = IB_UVERBS_QPT_RC;
    const Key expected = flags >= MLX5_QP_FLAG_TYPE_DCT ? Key::kQpTypes : kNone;
    EXPECT_EQ(
        RuleFor(Legacy(IB_USER_VERBS_CMD_CREATE_QP, plain, RDMA_DRIVER_MLX5, payload), rc_only),
        expected);
    EXPECT_EQ(RuleFor(Legacy(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_QP,
                             extended, RDMA_DRIVER_MLX5, payload),
                      rc_only),
              expected);
    EXPECT_EQ(RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
                               .Constant(UVERBS_ATTR_CREATE_QP_TYPE, IB_UVERBS_QPT_RC)
                               .In(UVERBS_ATTR_UHW_IN, payload)),
                      rc_only),
              expected);
    EXPECT_EQ(
        RuleFor(Legacy(IB_USER_VERBS_CMD_CREATE_QP, plain, RDMA_DRIVER_EFA, payload), rc_only),
        kNone);
  }
}

TEST(Verdict, AQpWithoutATypeIsRefused) {
  EXPECT_EQ(RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE))),
            Key::kQpTypes);
}

TEST(Verdict, XrcCoversItsDomainsAndQueues) {
  RequestRules rc_only;
  rc_only.qp_types = kRc;
  ib_uverbs_create_xsrq queue{};
  EXPECT_EQ(RuleFor(Legacy(IB_USER_VERBS_CMD_CREATE_XSRQ, queue), rc_only), kNone);
  queue.srq_type = IB_UVERBS_SRQT_XRC;
  ib_uverbs_open_qp shared{};
  shared.qp_type = IB_UVERBS_QPT_XRC_TGT;
  for (const auto& [rules, expected] :
       {std::pair(rc_only, Key::kQpTypes), std::pair(RequestRules{}, kNone)}) {
    EXPECT_EQ(RuleFor(Legacy(IB_USER_VERBS_CMD_CREATE_XSRQ, queue), rules), expected);
    EXPECT_EQ(RuleFor(Legacy(IB_USER_VERBS_CMD_OPEN_QP, shared), rules), expected);
    EXPECT_EQ(RuleFor(Legacy(IB_USER_VERBS_CMD_OPEN_XRCD, ib_uverbs_open_xrcd{}), rules), expected);
  }
}

TEST(Verdict, Mlx5sDataDirectQueryIsAllowedByDefault) {
  EXPECT_EQ(RuleFor(Wire(Builder(RDMA_DRIVER_MLX5, UVERBS_OBJECT_DEVICE, verbs::kVendor + 1)
                             .Add(verbs::kVendor, 4096, 0))),
            kNone);
}

}  // namespace
}  // namespace rdmashim::policy
