// Every core uverbs command: the ioctl methods in capitals, the legacy commands in lower case.
// Checked against drivers/infiniband/core of Linux 6.12 and 7.3.
#pragma once

#include "verbs/rows.h"

namespace rdmashim::verbs::core {

#define M RDMASHIM_MEMBER
// The kernel names a legacy command's number and structs after the command.
#define COMMAND(name, NAME) #name, IB_USER_VERBS_CMD_##NAME, sizeof(ib_uverbs_##name)
#define WITH_RESPONSE(name, NAME) COMMAND(name, NAME), sizeof(ib_uverbs_##name##_resp)

constexpr Param Access(const Param& param) { return param.As(Role::kAccess, Format::kAccess); }
constexpr Param Iova(const Param& param) { return param.As(Role::kIova, Format::kHex); }
constexpr Param Start(const Param& param) { return param.As(Role::kStart, Format::kHex); }
constexpr Param Length(const Param& param) { return param.As(Role::kLength); }
constexpr Param QpType(const Param& param) { return param.As(Role::kQpType, Format::kQpType); }
constexpr Param Depth(const Param& param) { return param.As(Role::kDepth); }
constexpr Param InlineBytes(size_t offset, uint16_t attr = UVERBS_ATTR_CORE_IN) {
  return Member("", offset, sizeof(uint32_t), attr).As(Role::kInlineBytes);
}
constexpr Param Target(const Param& param) { return param.As(Role::kHandle); }

// In every destroy method the handle is attribute 0, and a response, if any, attribute 1.
constexpr Command Destroy(const char* name, uint16_t object, uint16_t method,
                          Resource resource = Resource::kNone) {
  return Method(name, object, method, {Target(Handle(0, "handle"))}).Destroys(resource);
}
constexpr Command DestroyAndReport(const char* name, uint16_t object, uint16_t method,
                                   Resource resource = Resource::kNone) {
  return Method(name, object, method, {Target(Handle(0, "handle")), Out(1)}).Destroys(resource);
}

template <typename Cmd>
constexpr Param Channel() {
  return Member("", offsetof(Cmd, comp_channel), sizeof(int32_t)).As(Role::kChannel);
}

template <typename Cmd>
constexpr Params CreateQp() {
  return {QpType(M(Cmd, qp_type)), M(Cmd, pd_handle), Depth(M(Cmd, max_send_wr)),
          M(Cmd, max_recv_wr), InlineBytes(offsetof(Cmd, max_inline_data))};
}

template <typename Cmd>
constexpr Params Post(const Param& target) {
  return {Target(target), M(Cmd, wr_count).As(Role::kWorkCount),
          M(Cmd, sge_count).As(Role::kWorkCount)};
}

template <typename Cmd>
constexpr Params Multicast(Role gid, Role lid) {
  return {M(Cmd, qp_handle), M(Cmd, gid).As(gid, Format::kGid), M(Cmd, mlid).As(lid, Format::kHex)};
}

constexpr Params With(Params params, const Param& more) {
  params.push_back(more);
  return params;
}

// The extended form begins with the plain one.
using ModifyQp = ib_uverbs_modify_qp;
inline constexpr Params kModifyQp = {
    Target(M(ModifyQp, qp_handle)),
    M(ModifyQp, attr_mask).As(Role::kMask, Format::kHex),
    M(ModifyQp, qp_state).Shown(Format::kQpState).When(kQpState),
    Access(M(ModifyQp, qp_access_flags)).When(kQpAccessFlags),
    M(ModifyQp, pkey_index).As(Role::kPkeyIndex).When(kQpPkeyIndex),
    M(ModifyQp, port_num).When(kQpPort),
    M(ModifyQp, qkey).As(Role::kQkey, Format::kHex).When(kQpQkey),
    M(ModifyQp, dest).As(Role::kPath, Format::kQpDest).When(kQpAv),
    M(ModifyQp, alt_dest).As(Role::kPath, Format::kQpDest).When(kQpAltPath),
    M(ModifyQp, alt_pkey_index).As(Role::kPkeyIndex).When(kQpAltPath),
    M(ModifyQp, dest_qp_num).When(kQpDestQpn),
};

inline constexpr auto kCommands = std::to_array<Command>({
    // The device and the context. The broker fills in the two outputs that are left out.
    Method(
        "GET_CONTEXT", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT,
        {Out(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS).Is(Presence::kLeftOut),
         Out(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT).Is(Presence::kLeftOut), kPayloadIn, kPayloadOut})
        .Creates(Resource::kContext),
    Legacy(WITH_RESPONSE(get_context, GET_CONTEXT)).WithPayload().Creates(Resource::kContext),
    // These three have several optional outputs, for which the sealed window has no room.
    Method("QUERY_CONTEXT", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT,
           {Out(UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS),
            Out(UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT)})
        .InBroker(),
    Method("INFO_HANDLES", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INFO_HANDLES,
           {In(UVERBS_ATTR_INFO_OBJECT_ID, "object_id"), Out(UVERBS_ATTR_INFO_TOTAL_HANDLES),
            Out(UVERBS_ATTR_INFO_HANDLES_LIST)})
        .InBroker(),
    Method("QUERY_COMP_CNTR_CAPS", UVERBS_OBJECT_DEVICE, kMethodQueryCompCntrCaps,
           {Out(0), Out(1), Out(2)})
        .InBroker(),
    // The broker edits the answers of these, and of the GID queries.
    Legacy(WITH_RESPONSE(query_device, QUERY_DEVICE)).InBroker(),
    Extended("ex_query_device", IB_USER_VERBS_EX_CMD_QUERY_DEVICE).InBroker(),
    Method("QUERY_PORT", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT,
           {In(UVERBS_ATTR_QUERY_PORT_PORT_NUM, "port_num"), Out(UVERBS_ATTR_QUERY_PORT_RESP)}),
    Legacy(WITH_RESPONSE(query_port, QUERY_PORT), {M(ib_uverbs_query_port, port_num)}),
    Method("QUERY_PORT_SPEED", UVERBS_OBJECT_DEVICE, kMethodQueryPortSpeed,
           {In(0, "port_num"), Out(1)}),
    Method("QUERY_GID_TABLE", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE,
           {In(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, "entry_size"),
            In(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS), Out(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES),
            Out(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES)})
        .InBroker(),
    Method("QUERY_GID_ENTRY", UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY,
           {In(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, "port"),
            In(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, "gid_index"),
            In(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS), Out(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY)})
        .InBroker(),

    // Event fds.
    Method("ASYNC_EVENT_ALLOC", UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC,
           {New(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)}),
    Legacy(WITH_RESPONSE(create_comp_channel, CREATE_COMP_CHANNEL)),

    // Protection domains and XRC domains.
    Legacy(WITH_RESPONSE(alloc_pd, ALLOC_PD)).WithPayload().Creates(Resource::kPd),
    Destroy("PD_DESTROY", UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, Resource::kPd),
    Legacy(COMMAND(dealloc_pd, DEALLOC_PD), 0, {Target(M(ib_uverbs_dealloc_pd, pd_handle))})
        .Destroys(Resource::kPd),
    Legacy(WITH_RESPONSE(open_xrcd, OPEN_XRCD),
           {M(ib_uverbs_open_xrcd, fd), M(ib_uverbs_open_xrcd, oflags).Shown(Format::kHex)})
        .WithPayload()
        .Uses(Feature::kXrc),
    Destroy("XRCD_DESTROY", UVERBS_OBJECT_XRCD, UVERBS_METHOD_XRCD_DESTROY),
    Legacy(COMMAND(close_xrcd, CLOSE_XRCD), 0, {Target(M(ib_uverbs_close_xrcd, xrcd_handle))})
        .Destroys(),

    // Memory regions and windows.
    Legacy(WITH_RESPONSE(reg_mr, REG_MR),
           {M(ib_uverbs_reg_mr, pd_handle), Start(M(ib_uverbs_reg_mr, start)),
            Length(M(ib_uverbs_reg_mr, length)),
            Iova(Member("", offsetof(ib_uverbs_reg_mr, hca_va), 8)),
            Access(M(ib_uverbs_reg_mr, access_flags))})
        .WithPayload()
        .Creates(Resource::kMr),
    Legacy(WITH_RESPONSE(rereg_mr, REREG_MR),
           {Target(M(ib_uverbs_rereg_mr, mr_handle)),
            M(ib_uverbs_rereg_mr, flags).As(Role::kMask, Format::kHex),
            Start(M(ib_uverbs_rereg_mr, start)).When(kReregTranslation),
            Length(M(ib_uverbs_rereg_mr, length)).When(kReregTranslation),
            Access(M(ib_uverbs_rereg_mr, access_flags)).When(kReregAccess)})
        .WithPayload(),
    Method("REG_MR", UVERBS_OBJECT_MR, kMethodRegMr,
           {New(0), Handle(1, "pd_handle"), Handle(2, "dma_handle"), Iova(In(3)).ZeroIfAbsent(8),
            Start(In(4, "addr")), Length(In(5, "length")).ZeroIfAbsent(8),
            Access(In(6, "access_flags")).ZeroIfAbsent(4), Fd(7, "fd").As(Role::kDmabufFd),
            In(8, "fd_offset"), Out(9), Out(10), kPayloadIn, kPayloadOut})
        .Creates(Resource::kMr),
    Method("REG_DMABUF_MR", UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR,
           {New(UVERBS_ATTR_REG_DMABUF_MR_HANDLE),
            Handle(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, "pd_handle"),
            In(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, "offset"),
            Length(In(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, "length")).ZeroIfAbsent(8),
            Iova(In(UVERBS_ATTR_REG_DMABUF_MR_IOVA)).ZeroIfAbsent(8),
            In(UVERBS_ATTR_REG_DMABUF_MR_FD, "fd").As(Role::kDmabufFd).ZeroIfAbsent(4),
            Access(In(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, "access_flags")).ZeroIfAbsent(4),
            Out(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY), Out(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY)})
        .Creates(Resource::kMr),
    Method("DM_MR_REG", UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG,
           {New(UVERBS_ATTR_REG_DM_MR_HANDLE), In(UVERBS_ATTR_REG_DM_MR_OFFSET, "offset"),
            Length(In(UVERBS_ATTR_REG_DM_MR_LENGTH, "length")).ZeroIfAbsent(8),
            Handle(UVERBS_ATTR_REG_DM_MR_PD_HANDLE, "pd_handle"),
            Access(In(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS, "access_flags")).ZeroIfAbsent(4),
            Handle(UVERBS_ATTR_REG_DM_MR_DM_HANDLE, "dm_handle"),
            Out(UVERBS_ATTR_REG_DM_MR_RESP_LKEY), Out(UVERBS_ATTR_REG_DM_MR_RESP_RKEY)})
        .Creates(Resource::kMr),
    Method("ADVISE_MR", UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR,
           {Handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE, "pd_handle"),
            In(UVERBS_ATTR_ADVISE_MR_ADVICE, "advice"), In(UVERBS_ATTR_ADVISE_MR_FLAGS, "flags"),
            In(UVERBS_ATTR_ADVISE_MR_SGE_LIST)}),
    Method("QUERY_MR", UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR,
           {Handle(UVERBS_ATTR_QUERY_MR_HANDLE, "handle"), Out(UVERBS_ATTR_QUERY_MR_RESP_LKEY),
            Out(UVERBS_ATTR_QUERY_MR_RESP_RKEY), Out(UVERBS_ATTR_QUERY_MR_RESP_LENGTH),
            OptionalOut(UVERBS_ATTR_QUERY_MR_RESP_IOVA)}),
    Destroy("MR_DESTROY", UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, Resource::kMr),
    Legacy(COMMAND(dereg_mr, DEREG_MR), 0, {Target(M(ib_uverbs_dereg_mr, mr_handle))})
        .Destroys(Resource::kMr),
    Legacy(WITH_RESPONSE(alloc_mw, ALLOC_MW),
           {M(ib_uverbs_alloc_mw, pd_handle), M(ib_uverbs_alloc_mw, mw_type)})
        .WithPayload()
        .Uses(Feature::kMemoryWindow),
    Destroy("MW_DESTROY", UVERBS_OBJECT_MW, UVERBS_METHOD_MW_DESTROY),
    Legacy(COMMAND(dealloc_mw, DEALLOC_MW), 0, {Target(M(ib_uverbs_dealloc_mw, mw_handle))})
        .Destroys(),

    // Device memory, DMA handles and counters.
    Method("DM_ALLOC", UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC,
           {New(UVERBS_ATTR_ALLOC_DM_HANDLE), In(UVERBS_ATTR_ALLOC_DM_LENGTH, "length"),
            In(UVERBS_ATTR_ALLOC_DM_ALIGNMENT, "alignment")}),
    Destroy("DM_FREE", UVERBS_OBJECT_DM, UVERBS_METHOD_DM_FREE),
    Method("DMAH_ALLOC", kObjectDmah, 0, {New(0), In(1, "cpu_id"), In(2), In(3, "ph")}),
    Destroy("DMAH_FREE", kObjectDmah, 1),
    Method("COUNTERS_CREATE", UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_CREATE,
           {New(UVERBS_ATTR_CREATE_COUNTERS_HANDLE)}),
    Method("COUNTERS_READ", UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_READ,
           {Handle(UVERBS_ATTR_READ_COUNTERS_HANDLE, "handle"), Out(UVERBS_ATTR_READ_COUNTERS_BUFF),
            In(UVERBS_ATTR_READ_COUNTERS_FLAGS, "flags")}),
    Destroy("COUNTERS_DESTROY", UVERBS_OBJECT_COUNTERS, UVERBS_METHOD_COUNTERS_DESTROY),
    Method("COMP_CNTR_CREATE", kObjectCompCntr, 0, {New(0)}),
    Destroy("COMP_CNTR_DESTROY", kObjectCompCntr, 1),
    Method("COMP_CNTR_MODIFY", kObjectCompCntr, 2,
           {Handle(0, "handle"), In(1, "entry"), In(2, "op"), In(3, "value")}),
    Method("COMP_CNTR_READ", kObjectCompCntr, 3, {Handle(0, "handle"), In(1, "entry"), Out(2)}),
    Method("QP_ATTACH_COMP_CNTR", UVERBS_OBJECT_QP, kMethodAttachCompCntr,
           {Handle(0, "handle"), Handle(1, "cntr_handle"), In(2, "op_mask").Shown(Format::kHex)}),

    // Completion queues. Attributes 8 to 12 name the queue's buffer, in kernels after 6.12.
    Method("CQ_CREATE", UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE,
           {New(UVERBS_ATTR_CREATE_CQ_HANDLE), Depth(In(UVERBS_ATTR_CREATE_CQ_CQE, "cqe")),
            In(UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
            Fd(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, "comp_channel").As(Role::kChannel),
            In(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, "comp_vector"),
            In(UVERBS_ATTR_CREATE_CQ_FLAGS, "flags"), Out(UVERBS_ATTR_CREATE_CQ_RESP_CQE),
            Fd(UVERBS_ATTR_CREATE_CQ_EVENT_FD), In(8).As(Role::kQueue), In(9),
            Fd(10, "buffer_fd").As(Role::kDmabufFd), In(11), Buffer(12), kPayloadIn, kPayloadOut})
        .Creates(Resource::kCq),
    Legacy(WITH_RESPONSE(create_cq, CREATE_CQ),
           {Depth(M(ib_uverbs_create_cq, cqe)), M(ib_uverbs_create_cq, comp_vector),
            Channel<ib_uverbs_create_cq>()})
        .WithPayload()
        .Creates(Resource::kCq),
    Extended("ex_create_cq", IB_USER_VERBS_EX_CMD_CREATE_CQ,
             {Depth(M(ib_uverbs_ex_create_cq, cqe)), M(ib_uverbs_ex_create_cq, comp_vector),
              M(ib_uverbs_ex_create_cq, flags), Channel<ib_uverbs_ex_create_cq>()})
        .Creates(Resource::kCq),
    Legacy(WITH_RESPONSE(resize_cq, RESIZE_CQ),
           {M(ib_uverbs_resize_cq, cq_handle), M(ib_uverbs_resize_cq, cqe)})
        .WithPayload(),
    Extended("ex_modify_cq", IB_USER_VERBS_EX_CMD_MODIFY_CQ, {M(ib_uverbs_ex_modify_cq, cq_handle)},
             Presence::kLeftOut),
    Legacy(WITH_RESPONSE(poll_cq, POLL_CQ),
           {M(ib_uverbs_poll_cq, cq_handle), M(ib_uverbs_poll_cq, ne)}),
    Legacy(COMMAND(req_notify_cq, REQ_NOTIFY_CQ), 0,
           {M(ib_uverbs_req_notify_cq, cq_handle), M(ib_uverbs_req_notify_cq, solicited_only)}),
    DestroyAndReport("CQ_DESTROY", UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY, Resource::kCq),
    Legacy(WITH_RESPONSE(destroy_cq, DESTROY_CQ), {Target(M(ib_uverbs_destroy_cq, cq_handle))})
        .Destroys(Resource::kCq),

    // Queue pairs. Attributes 15 to 17 name the queues' buffers, in kernels after 6.12.
    Method(
        "QP_CREATE", UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE,
        {New(UVERBS_ATTR_CREATE_QP_HANDLE),
         QpType(In(UVERBS_ATTR_CREATE_QP_TYPE, "qp_type")).ZeroIfAbsent(8),
         Handle(UVERBS_ATTR_CREATE_QP_XRCD_HANDLE, "xrcd_handle"),
         Handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE, "pd_handle"),
         Handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, "srq_handle"),
         Handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, "send_cq_handle"),
         Handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, "recv_cq_handle"),
         Handle(UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE, "ind_table_handle").As(Role::kRss),
         In(UVERBS_ATTR_CREATE_QP_USER_HANDLE),
         In(UVERBS_ATTR_CREATE_QP_CAP),
         Depth(Member("", offsetof(ib_uverbs_qp_cap, max_send_wr), 4, UVERBS_ATTR_CREATE_QP_CAP)),
         InlineBytes(offsetof(ib_uverbs_qp_cap, max_inline_data), UVERBS_ATTR_CREATE_QP_CAP),
         In(UVERBS_ATTR_CREATE_QP_FLAGS, "flags").Shown(Format::kHex),
         In(UVERBS_ATTR_CREATE_QP_SOURCE_QPN, "source_qpn").As(Role::kUsesRaw),
         Fd(UVERBS_ATTR_CREATE_QP_EVENT_FD),
         Out(UVERBS_ATTR_CREATE_QP_RESP_CAP),
         Out(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM),
         Buffer(15),
         Buffer(16),
         Buffer(17),
         kPayloadIn,
         kPayloadOut})
        .Creates(Resource::kQp),
    Legacy(WITH_RESPONSE(create_qp, CREATE_QP), CreateQp<ib_uverbs_create_qp>())
        .WithPayload()
        .Creates(Resource::kQp),
    Extended("ex_create_qp", IB_USER_VERBS_EX_CMD_CREATE_QP,
             With(With(CreateQp<ib_uverbs_ex_create_qp>(), M(ib_uverbs_ex_create_qp, create_flags)
                                                               .As(Role::kUsesRaw, Format::kHex)
                                                               .Bits(kQpCreateSourceQpn)),
                  Member("", offsetof(ib_uverbs_ex_create_qp, comp_mask), 4)
                      .As(Role::kRss)
                      .Bits(IB_UVERBS_CREATE_QP_MASK_IND_TABLE)))
        .Creates(Resource::kQp),
    Legacy(COMMAND(open_qp, OPEN_QP), sizeof(ib_uverbs_create_qp_resp),
           {QpType(M(ib_uverbs_open_qp, qp_type)), M(ib_uverbs_open_qp, qpn)})
        .WithPayload()
        .Creates(Resource::kQp),
    Legacy(COMMAND(modify_qp, MODIFY_QP), 0, kModifyQp).InBroker(),
    Extended("ex_modify_qp", IB_USER_VERBS_EX_CMD_MODIFY_QP, kModifyQp).InBroker(),
    // The broker edits the GID index in the answer.
    Legacy(WITH_RESPONSE(query_qp, QUERY_QP), {M(ib_uverbs_query_qp, qp_handle)}).InBroker(),
    Legacy(WITH_RESPONSE(post_send, POST_SEND),
           Post<ib_uverbs_post_send>(M(ib_uverbs_post_send, qp_handle))),
    Legacy(WITH_RESPONSE(post_recv, POST_RECV),
           Post<ib_uverbs_post_recv>(M(ib_uverbs_post_recv, qp_handle))),
    Legacy(COMMAND(attach_mcast, ATTACH_MCAST), 0,
           Multicast<ib_uverbs_attach_mcast>(Role::kGroupGid, Role::kGroupLid))
        .InBroker(),
    Legacy(COMMAND(detach_mcast, DETACH_MCAST), 0,
           Multicast<ib_uverbs_detach_mcast>(Role::kNone, Role::kNone))
        .InBroker(),
    DestroyAndReport("QP_DESTROY", UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY, Resource::kQp),
    Legacy(WITH_RESPONSE(destroy_qp, DESTROY_QP), {Target(M(ib_uverbs_destroy_qp, qp_handle))})
        .Destroys(Resource::kQp),

    // Address handles.
    Legacy(WITH_RESPONSE(create_ah, CREATE_AH),
           {M(ib_uverbs_create_ah, pd_handle),
            M(ib_uverbs_create_ah, attr).As(Role::kPath, Format::kAhAttr)})
        .WithPayload()
        .InBroker()
        .Creates(Resource::kAh),
    Destroy("AH_DESTROY", UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY, Resource::kAh),
    Legacy(COMMAND(destroy_ah, DESTROY_AH), 0, {Target(M(ib_uverbs_destroy_ah, ah_handle))})
        .Destroys(Resource::kAh),

    // Shared receive queues. Attribute 14 names the queue's buffer, in kernels after 6.12.
    Method("SRQ_CREATE", UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE,
           {New(UVERBS_ATTR_CREATE_SRQ_HANDLE),
            In(UVERBS_ATTR_CREATE_SRQ_TYPE, "srq_type").As(Role::kSrqType).ZeroIfAbsent(8),
            Handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, "pd_handle"),
            Handle(UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE, "xrcd_handle"),
            Handle(UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE, "cq_handle"),
            In(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE), In(UVERBS_ATTR_CREATE_SRQ_MAX_WR, "max_wr"),
            In(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, "max_sge"), In(UVERBS_ATTR_CREATE_SRQ_LIMIT),
            In(UVERBS_ATTR_CREATE_SRQ_MAX_NUM_TAGS), Fd(UVERBS_ATTR_CREATE_SRQ_EVENT_FD),
            Out(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR), Out(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE),
            OptionalOut(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM), Buffer(14), kPayloadIn, kPayloadOut})
        .Creates(Resource::kSrq),
    Legacy(WITH_RESPONSE(create_srq, CREATE_SRQ),
           {M(ib_uverbs_create_srq, pd_handle), M(ib_uverbs_create_srq, max_wr)})
        .WithPayload()
        .Creates(Resource::kSrq),
    Legacy(COMMAND(create_xsrq, CREATE_XSRQ), sizeof(ib_uverbs_create_srq_resp),
           {M(ib_uverbs_create_xsrq, srq_type).As(Role::kSrqType),
            M(ib_uverbs_create_xsrq, pd_handle), M(ib_uverbs_create_xsrq, max_wr)})
        .WithPayload()
        .Creates(Resource::kSrq),
    // modify_srq runs in the caller, as rxe writes to an address in the payload.
    Legacy(COMMAND(modify_srq, MODIFY_SRQ), 0,
           {M(ib_uverbs_modify_srq, srq_handle), M(ib_uverbs_modify_srq, max_wr),
            M(ib_uverbs_modify_srq, srq_limit)})
        .WithPayload(),
    Legacy(WITH_RESPONSE(query_srq, QUERY_SRQ), {M(ib_uverbs_query_srq, srq_handle)}),
    Legacy(WITH_RESPONSE(post_srq_recv, POST_SRQ_RECV),
           Post<ib_uverbs_post_srq_recv>(M(ib_uverbs_post_srq_recv, srq_handle))),
    DestroyAndReport("SRQ_DESTROY", UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY, Resource::kSrq),
    Legacy(WITH_RESPONSE(destroy_srq, DESTROY_SRQ), {Target(M(ib_uverbs_destroy_srq, srq_handle))})
        .Destroys(Resource::kSrq),

    // Work queues and indirection tables, which serve raw packets only.
    Method("WQ_CREATE", UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_CREATE,
           {New(UVERBS_ATTR_CREATE_WQ_HANDLE), Handle(UVERBS_ATTR_CREATE_WQ_PD_HANDLE, "pd_handle"),
            Handle(UVERBS_ATTR_CREATE_WQ_CQ_HANDLE, "cq_handle"),
            In(UVERBS_ATTR_CREATE_WQ_USER_HANDLE), In(UVERBS_ATTR_CREATE_WQ_TYPE),
            Fd(UVERBS_ATTR_CREATE_WQ_EVENT_FD), In(UVERBS_ATTR_CREATE_WQ_MAX_WR, "max_wr"),
            In(UVERBS_ATTR_CREATE_WQ_MAX_SGE), In(UVERBS_ATTR_CREATE_WQ_FLAGS),
            Out(UVERBS_ATTR_CREATE_WQ_RESP_MAX_WR), Out(UVERBS_ATTR_CREATE_WQ_RESP_MAX_SGE),
            OptionalOut(UVERBS_ATTR_CREATE_WQ_RESP_WQ_NUM), kPayloadIn, kPayloadOut})
        .Uses(Feature::kRawPacket),
    Extended("ex_create_wq", IB_USER_VERBS_EX_CMD_CREATE_WQ,
             {M(ib_uverbs_ex_create_wq, pd_handle), M(ib_uverbs_ex_create_wq, max_wr)})
        .Uses(Feature::kRawPacket),
    Extended("ex_modify_wq", IB_USER_VERBS_EX_CMD_MODIFY_WQ, {M(ib_uverbs_ex_modify_wq, wq_handle)},
             Presence::kLeftOut)
        .Uses(Feature::kRawPacket),
    DestroyAndReport("WQ_DESTROY", UVERBS_OBJECT_WQ, UVERBS_METHOD_WQ_DESTROY),
    Extended("ex_destroy_wq", IB_USER_VERBS_EX_CMD_DESTROY_WQ,
             {Target(M(ib_uverbs_ex_destroy_wq, wq_handle))})
        .Destroys(),
    Extended("ex_create_rwq_ind_tbl", IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL,
             {M(ib_uverbs_ex_create_rwq_ind_table, log_ind_tbl_size)})
        .Uses(Feature::kRawPacket),
    Destroy("RWQ_IND_TBL_DESTROY", UVERBS_OBJECT_RWQ_IND_TBL, UVERBS_METHOD_RWQ_IND_TBL_DESTROY),
    Extended("ex_destroy_rwq_ind_tbl", IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL,
             {Target(M(ib_uverbs_ex_destroy_rwq_ind_table, ind_tbl_handle))})
        .Destroys(),

    // Flow steering. Creation runs in the caller: mlx5 follows a pointer in the payload.
    Extended("ex_create_flow", IB_USER_VERBS_EX_CMD_CREATE_FLOW,
             {M(ib_uverbs_create_flow, qp_handle)})
        .Uses(Feature::kFlowSteering),
    Destroy("FLOW_DESTROY", UVERBS_OBJECT_FLOW, UVERBS_METHOD_FLOW_DESTROY),
    Extended("ex_destroy_flow", IB_USER_VERBS_EX_CMD_DESTROY_FLOW,
             {Target(M(ib_uverbs_destroy_flow, flow_handle))})
        .Destroys(),
    Destroy("FLOW_ACTION_DESTROY", UVERBS_OBJECT_FLOW_ACTION, UVERBS_METHOD_FLOW_ACTION_DESTROY),
});

#undef M
#undef COMMAND
#undef WITH_RESPONSE

}  // namespace rdmashim::verbs::core
