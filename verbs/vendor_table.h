// What each vendor adds to uverbs. Checked against drivers/infiniband/{hw,sw} of Linux 6.12
// and 7.3, and the providers of rdma-core 65. docs/devices.md says what has been run.
//
// Vendors' ids all start at kVendor and so collide, which is why the driver is part of the key. The
// kernel rejects a header that names another device's driver. Ids are given as numbers, in the
// order of the kernel's enums, because distributions' headers lack the later ones.
#pragma once

#include <rdma/mlx5-abi.h>

#include "verbs/rows.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::verbs::vendor {

inline constexpr auto kVendors = std::to_array<Vendor>({
    {.name = "mlx5",
     .driver = RDMA_DRIVER_MLX5,
     .live_psns = true,
     .counting = Counting::kQps,
     .own_address_handles = OwnHandles::kOnInfiniBand,
     .library_writes = LibraryWrites::kDatagramPaths,
     .queues = {{0, 8}, {0, 8}, {0, 8}, {40}}},
    {.name = "efa", .driver = RDMA_DRIVER_EFA, .counting = Counting::kPorts},
    // irdma has no methods of its own. Its queue memory goes through reg_mr.
    {.name = "irdma", .driver = RDMA_DRIVER_I40IW},
    {.name = "bnxt_re", .driver = RDMA_DRIVER_BNXT_RE},
    {.name = "rxe", .driver = RDMA_DRIVER_RXE, .shared_doorbell = true, .live_psns = true},
    // siw reads short payloads from the memory of whichever process rings.
    {.name = "siw", .driver = RDMA_DRIVER_SIW},
    // These have no methods of their own.
    {.name = "ionic", .driver = kDriverIonic, .queues = {{0, 16}, {0, 16}, {0}, {}, true}},
    {.name = "mana", .driver = kDriverMana},  // it pins every queue for writing
    {.name = "erdma",
     .driver = RDMA_DRIVER_ERDMA,
     .writes_read_only_pages = true,
     .queues = {{0, 8}, {0, 8}}},
    {.name = "hns",
     .driver = RDMA_DRIVER_HNS,
     .library_writes = LibraryWrites::kLevelsToo,
     .writes_read_only_pages = true,
     .queues = {{0, 8}, {0, 8, 24}, {0, 8, 16}}},
    {.name = "qedr", .driver = RDMA_DRIVER_QEDR, .queues = {{0}, {8, 24}, {0, 8}}},
    {.name = "mlx4",
     .driver = RDMA_DRIVER_MLX4,
     .own_address_handles = OwnHandles::kAlways,
     .library_writes = LibraryWrites::kDatagramPaths,
     .writes_read_only_pages = true,
     .queues = {{0, 8}, {0, 8}, {0, 8}, {}, true}},
});

constexpr Command Mlx5(const char* name, uint16_t object, uint16_t method, Params params) {
  return Method(name, object, method, params, RDMA_DRIVER_MLX5);
}
constexpr Command Devx(const char* name, uint16_t object, uint16_t method, Params params) {
  return Mlx5(name, object, method, params).Uses(Feature::kDevx);
}
constexpr Command Unvetted(const char* name, uint16_t object, uint16_t method, Params params) {
  return Mlx5(name, object, method, params).Uses(Feature::kUnvettedDevx);
}
constexpr Command Steering(const char* name, uint16_t object, uint16_t method, Params params) {
  return Mlx5(name, object, method, params).Uses(Feature::kFlowSteering);
}
constexpr Command Bnxt(const char* name, uint16_t object, uint16_t method, Params params) {
  return Method(name, object, method, params, RDMA_DRIVER_BNXT_RE);
}

inline constexpr Params kOneHandle = {Handle(V(0), "handle")};
inline constexpr Param kTarget = Handle(V(0), "handle").As(Role::kHandle);

constexpr Param InboxAt(uint16_t id) { return In(id, "inbox").As(Role::kInbox, Format::kInbox); }

inline constexpr auto kCommands = std::to_array<Command>({
    // mlx5: what ordinary programs use.
    Mlx5("MLX5_UAR_OBJ_ALLOC", kMlx5Uar, V(0),
         {New(V(0)), In(V(1), "type"), Out(V(2)), Out(V(3)), Out(V(4))}),
    Mlx5("MLX5_UAR_OBJ_DESTROY", kMlx5Uar, V(1), kOneHandle),
    Mlx5("MLX5_QUERY_PORT", UVERBS_OBJECT_DEVICE, V(0), {In(V(0), "port_num"), Out(V(1))}),
    Mlx5("MLX5_GET_DATA_DIRECT_SYSFS_PATH", UVERBS_OBJECT_DEVICE, V(1), {Out(V(0))}),
    Mlx5("MLX5_PD_QUERY", UVERBS_OBJECT_PD, V(0), {Handle(V(0), "handle"), Out(V(1))}),
    Mlx5("MLX5_DM_MAP_OP_ADDR", UVERBS_OBJECT_DM, V(0),
         {Handle(V(0), "handle"), In(V(1), "op"), Out(V(2)), OptionalOut(V(3))}),
    Mlx5("MLX5_DM_QUERY", UVERBS_OBJECT_DM, V(1),
         {Handle(V(0), "handle"), Out(V(1)), Out(V(2)), Out(V(3))}),

    // mlx5: DEVX, which passes firmware commands through. An inbox holds no address of the
    // program's, so the broker can run those whose device, answer or result it must know.
    Devx("MLX5_DEVX_OTHER", kMlx5Devx, V(0),
         {InboxAt(V(0)), Out(V(1)), Member("opcode_be", 0, 2, V(0)).Shown(Format::kHex)})
        .InBroker(),
    Devx("MLX5_DEVX_QUERY_UAR", kMlx5Devx, V(1), {In(V(0), "user_idx"), Out(V(1))}),
    Devx("MLX5_DEVX_QUERY_EQN", kMlx5Devx, V(2), {In(V(0), "user_vec"), Out(V(1))}),
    Devx("MLX5_DEVX_SUBSCRIBE_EVENT", kMlx5Devx, V(3),
         {Fd(V(0), "fd"), Handle(V(1), "handle"), In(V(2)), In(V(3)), In(V(4))}),
    Devx("MLX5_DEVX_OBJ_CREATE", kMlx5DevxObj, V(0),
         {Attr(Kind::kNewHandle, V(0), ""), InboxAt(V(1)), Out(V(2))})
        .InBroker(),
    // A program may give back what it has, whatever the policy has since become.
    Mlx5("MLX5_DEVX_OBJ_DESTROY", kMlx5DevxObj, V(1), {kTarget}).Destroys(),
    Devx("MLX5_DEVX_OBJ_MODIFY", kMlx5DevxObj, V(2), {kTarget, InboxAt(V(1)), Out(V(2))})
        .InBroker(),
    Devx("MLX5_DEVX_OBJ_QUERY", kMlx5DevxObj, V(3),
         {Handle(V(0), "handle"), InboxAt(V(1)), Out(V(2))}),
    Devx("MLX5_DEVX_OBJ_ASYNC_QUERY", kMlx5DevxObj, V(4),
         {Handle(V(0), "handle"), InboxAt(V(1)), Fd(V(2), "fd"), In(V(3)), In(V(4))}),
    // With the fd, the address is an offset in that dma-buf.
    Devx("MLX5_DEVX_UMEM_REG", kMlx5DevxUmem, V(0),
         {New(V(0)), In(V(1), "addr").As(Role::kStart, Format::kHex).ZeroIfAbsent(8),
          In(V(2), "len").As(Role::kLength).ZeroIfAbsent(8),
          In(V(3), "access").As(Role::kAccess, Format::kAccess).ZeroIfAbsent(4), Out(V(4)),
          In(V(5)), Fd(V(6), "dmabuf_fd").As(Role::kDmabufFd)})
        .Creates(Resource::kPinnedBytes),
    Mlx5("MLX5_DEVX_UMEM_DEREG", kMlx5DevxUmem, V(1), {kTarget}).Destroys(Resource::kPinnedBytes),
    Devx("MLX5_DEVX_ASYNC_CMD_FD_ALLOC", kMlx5AsyncCmdFd, V(0), {New(V(0))}),
    Devx("MLX5_DEVX_ASYNC_EVENT_FD_ALLOC", kMlx5AsyncEventFd, V(0), {New(V(0)), In(V(1), "flags")}),
    Unvetted("MLX5_VAR_OBJ_ALLOC", kMlx5Var, V(0),
             {New(V(0)), Out(V(1)), Out(V(2)), Out(V(3)), In(V(4), "flags")}),
    Unvetted("MLX5_VAR_OBJ_DESTROY", kMlx5Var, V(1), kOneHandle),
    Unvetted("MLX5_PP_OBJ_ALLOC", kMlx5Pp, V(0),
             {New(V(0)), In(V(1)), In(V(2), "flags"), Out(V(3))}),
    Unvetted("MLX5_PP_OBJ_DESTROY", kMlx5Pp, V(1), kOneHandle),

    // mlx5: flow steering. An array of handles is laid out like any other input.
    Steering("MLX5_CREATE_FLOW", UVERBS_OBJECT_FLOW, V(0),
             {New(V(0)), In(V(1)), Handle(V(2), "dest_qp"), Handle(V(3), "dest_devx"),
              Handle(V(4), "matcher"), In(V(5)), In(V(6), "tag"), In(V(7)), In(V(8)),
              In(V(9), "flags")}),
    Steering("MLX5_DESTROY_FLOW", UVERBS_OBJECT_FLOW, V(1), kOneHandle),
    Steering("MLX5_FLOW_MATCHER_CREATE", kMlx5FlowMatcher, V(0),
             {New(V(0)), In(V(1)), In(V(2)), In(V(3)), In(V(4)), In(V(5), "ft_type"), In(V(6))}),
    Steering("MLX5_FLOW_MATCHER_DESTROY", kMlx5FlowMatcher, V(1), kOneHandle),
    Steering("MLX5_CREATE_MODIFY_HEADER", UVERBS_OBJECT_FLOW_ACTION, V(0),
             {New(V(0)), In(V(1)), In(V(2), "ft_type")}),
    Steering("MLX5_CREATE_PACKET_REFORMAT", UVERBS_OBJECT_FLOW_ACTION, V(1),
             {New(V(0)), In(V(1), "type"), In(V(2), "ft_type"), In(V(3))}),
    // The kernel declares the table's id as an input, and then writes it.
    Steering("MLX5_STEERING_ANCHOR_CREATE", kMlx5SteeringAnchor, V(0),
             {New(V(0)), In(V(1), "ft_type"), In(V(2), "priority"), Out(V(3))}),
    Steering("MLX5_STEERING_ANCHOR_DESTROY", kMlx5SteeringAnchor, V(1), kOneHandle),

    Method("EFA_MR_QUERY", UVERBS_OBJECT_MR, V(0),
           {Handle(V(0), "handle"), Out(V(1)), Out(V(2)), Out(V(3)), Out(V(4))}, RDMA_DRIVER_EFA),

    Bnxt("BNXT_RE_ALLOC_PAGE", kBnxtAllocPage, V(0),
         {New(V(0)), In(V(1), "type"), Out(V(2)), Out(V(3)), Out(V(4))}),
    Bnxt("BNXT_RE_DESTROY_PAGE", kBnxtAllocPage, V(1), kOneHandle),
    Bnxt("BNXT_RE_NOTIFY_DRV", kBnxtNotifyDrv, V(0), {}),
    Bnxt("BNXT_RE_GET_TOGGLE_MEM", kBnxtToggleMem, V(0),
         {New(V(0)), In(V(1), "type"), In(V(2), "res_id"), Out(V(3)), Out(V(4)), Out(V(5)),
          Handle(V(6), "cq_handle"), Handle(V(7), "srq_handle")}),
    Bnxt("BNXT_RE_RELEASE_TOGGLE_MEM", kBnxtToggleMem, V(1), kOneHandle),
});

inline constexpr Param kMlx5ContextFlags = RDMASHIM_PAYLOAD(mlx5_ib_alloc_ucontext_req_v2, flags)
                                               .As(Role::kUsesDevx, Format::kHex)
                                               .Bits(MLX5_IB_ALLOC_UCTX_DEVX);

// These override the core type, even RC.
inline constexpr Param kMlx5DcFlags = RDMASHIM_PAYLOAD(mlx5_ib_create_qp, flags)
                                          .As(Role::kDriverQp, Format::kHex)
                                          .Bits(MLX5_QP_FLAG_TYPE_DCT | MLX5_QP_FLAG_TYPE_DCI);

// The offset is that of `sl` in struct efa_ibv_create_qp.
inline constexpr Param kEfaServiceLevel =
    Member("uhw.sl", 18, 1, UVERBS_ATTR_UHW_IN).As(Role::kServiceLevel);

inline constexpr auto kExtensions = std::to_array<Extension>({
    {RDMA_DRIVER_MLX5,
     MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT),
     {kMlx5ContextFlags}},
    {RDMA_DRIVER_MLX5, LegacyKey(IB_USER_VERBS_CMD_GET_CONTEXT), {kMlx5ContextFlags}},
    {RDMA_DRIVER_MLX5, MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT), {Out(V(0))}},
    // Where a method has the two payload attributes, a vendor's own begin after them.
    {RDMA_DRIVER_MLX5,
     MethodKey(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE),
     {In(V(2), "uar_index"), Buffer(V(3))}},
    {RDMA_DRIVER_MLX5,
     MethodKey(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE),
     {Buffer(V(2)), kMlx5DcFlags}},
    {RDMA_DRIVER_MLX5, MethodKey(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE), {Buffer(V(2))}},
    {RDMA_DRIVER_MLX5, LegacyKey(IB_USER_VERBS_CMD_CREATE_QP), {kMlx5DcFlags}},
    {RDMA_DRIVER_MLX5, ExtendedKey(IB_USER_VERBS_EX_CMD_CREATE_QP), {kMlx5DcFlags}},
    {RDMA_DRIVER_MLX5,
     MethodKey(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR),
     {In(V(0), "mlx5_flags")}},
    {RDMA_DRIVER_MLX5,
     MethodKey(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC),
     {Out(V(0)), OptionalOut(V(1)), In(V(2), "type")}},
    {RDMA_DRIVER_EFA, MethodKey(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE), {kEfaServiceLevel}},
    {RDMA_DRIVER_EFA, LegacyKey(IB_USER_VERBS_CMD_CREATE_QP), {kEfaServiceLevel}},
    {RDMA_DRIVER_EFA, ExtendedKey(IB_USER_VERBS_EX_CMD_CREATE_QP), {kEfaServiceLevel}},
    {RDMA_DRIVER_EFA, MethodKey(kObjectCompCntr, 0), {Buffer(V(0)), Buffer(V(1))}},
});

}  // namespace rdmashim::verbs::vendor
