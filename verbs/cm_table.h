// Every rdma_cm command. Checked against drivers/infiniband/core/ucma.c of Linux 6.12.
//
// All run in the broker. So each row has every address and fd in its struct, which the broker
// replaces with its own: Role::kResponse, kOptionValue and kChannel.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "verbs/rows.h"

namespace rdmashim::verbs::cm {

#define M RDMASHIM_MEMBER

// A struct's response and id need no mention in its row.
template <typename Cmd>
constexpr Command Row(const char* name, uint32_t command, Params others = {}) {
  Params params;
  if constexpr (requires(Cmd cmd) { cmd.response; }) {
    params.push_back(
        Member("", offsetof(Cmd, response), sizeof(Cmd::response)).As(Role::kResponse));
  }
  for (const Param& param : others) params.push_back(param);
  if constexpr (requires(Cmd cmd) { cmd.id; }) params.push_back(M(Cmd, id).As(Role::kHandle));
  return {.name = name,
          .key = CmKey(command),
          .executor = Executor::kBroker,
          .request_size = sizeof(Cmd),
          .params = params};
}

constexpr Param Source(const Param& param) { return param.As(Role::kSource, Format::kSockaddr); }
constexpr Param Destination(const Param& param) {
  return param.As(Role::kDestination, Format::kSockaddr);
}

// These two came after Linux 6.12, and are as rdma-core 65 has them.
struct ResolveIbService {
  uint32_t id;
  uint32_t reserved;
  uint64_t service_id;
  std::array<char, 64> service_name;
  uint64_t flags;
};
struct WriteEvent {
  uint32_t id;
  uint32_t reserved;
  uint32_t event;
  uint32_t status;
  union {
    rdma_ucm_conn_param conn;
    rdma_ucm_ud_param ud;
    uint64_t arg;
  } param;
};

inline constexpr auto kCommands = std::to_array<Command>({
    Row<rdma_ucm_create_id>("cm_create_id", RDMA_USER_CM_CMD_CREATE_ID,
                            {M(rdma_ucm_create_id, ps).Shown(Format::kHex)}),
    Row<rdma_ucm_destroy_id>("cm_destroy_id", RDMA_USER_CM_CMD_DESTROY_ID),
    Row<rdma_ucm_bind_ip>("cm_bind_ip", RDMA_USER_CM_CMD_BIND_IP,
                          {Source(M(rdma_ucm_bind_ip, addr))}),
    Row<rdma_ucm_bind>("cm_bind", RDMA_USER_CM_CMD_BIND, {Source(M(rdma_ucm_bind, addr))}),
    Row<rdma_ucm_resolve_ip>(
        "cm_resolve_ip", RDMA_USER_CM_CMD_RESOLVE_IP,
        {Source(M(rdma_ucm_resolve_ip, src_addr)), Destination(M(rdma_ucm_resolve_ip, dst_addr))}),
    Row<rdma_ucm_resolve_addr>("cm_resolve_addr", RDMA_USER_CM_CMD_RESOLVE_ADDR,
                               {Source(M(rdma_ucm_resolve_addr, src_addr)),
                                Destination(M(rdma_ucm_resolve_addr, dst_addr))}),
    Row<rdma_ucm_resolve_route>("cm_resolve_route", RDMA_USER_CM_CMD_RESOLVE_ROUTE),
    Row<rdma_ucm_query>("cm_query_route", RDMA_USER_CM_CMD_QUERY_ROUTE),
    Row<rdma_ucm_query>("cm_query", RDMA_USER_CM_CMD_QUERY, {M(rdma_ucm_query, option)}),
    Row<rdma_ucm_connect>("cm_connect", RDMA_USER_CM_CMD_CONNECT,
                          {M(rdma_ucm_connect, conn_param.qp_num).As(Role::kQpNumber)}),
    Row<rdma_ucm_listen>("cm_listen", RDMA_USER_CM_CMD_LISTEN, {M(rdma_ucm_listen, backlog)}),
    Row<rdma_ucm_accept>("cm_accept", RDMA_USER_CM_CMD_ACCEPT,
                         {M(rdma_ucm_accept, conn_param.qp_num).As(Role::kQpNumber)}),
    Row<rdma_ucm_reject>("cm_reject", RDMA_USER_CM_CMD_REJECT, {M(rdma_ucm_reject, reason)}),
    Row<rdma_ucm_disconnect>("cm_disconnect", RDMA_USER_CM_CMD_DISCONNECT),
    Row<rdma_ucm_init_qp_attr>("cm_init_qp_attr", RDMA_USER_CM_CMD_INIT_QP_ATTR,
                               {M(rdma_ucm_init_qp_attr, qp_state).Shown(Format::kQpState)}),
    Row<rdma_ucm_get_event>("cm_get_event", RDMA_USER_CM_CMD_GET_EVENT),
    Row<rdma_ucm_set_option>(
        "cm_set_option", RDMA_USER_CM_CMD_SET_OPTION,
        {Member("", offsetof(rdma_ucm_set_option, optval), 8).As(Role::kOptionValue),
         M(rdma_ucm_set_option, level), M(rdma_ucm_set_option, optname),
         M(rdma_ucm_set_option, optlen).As(Role::kOptionLength)}),
    Row<rdma_ucm_notify>("cm_notify", RDMA_USER_CM_CMD_NOTIFY, {M(rdma_ucm_notify, event)}),
    Row<rdma_ucm_join_ip_mcast>("cm_join_ip_mcast", RDMA_USER_CM_CMD_JOIN_IP_MCAST,
                                {Destination(M(rdma_ucm_join_ip_mcast, addr))}),
    Row<rdma_ucm_join_mcast>("cm_join_mcast", RDMA_USER_CM_CMD_JOIN_MCAST,
                             {Destination(M(rdma_ucm_join_mcast, addr))}),
    Row<rdma_ucm_destroy_id>("cm_leave_mcast", RDMA_USER_CM_CMD_LEAVE_MCAST),
    Row<rdma_ucm_migrate_id>("cm_migrate_id", RDMA_USER_CM_CMD_MIGRATE_ID,
                             {M(rdma_ucm_migrate_id, fd).As(Role::kChannel)}),
    Row<ResolveIbService>("cm_resolve_ib_service", kCmResolveIbService,
                          {M(ResolveIbService, service_id).Shown(Format::kHex)}),
    Row<WriteEvent>("cm_write_cm_event", kCmWriteEvent, {M(WriteEvent, event)}),
});

#undef M

}  // namespace rdmashim::verbs::cm
