// Takes an RC QP through its states. Each function returns whether it worked.
#pragma once

#include <infiniband/verbs.h>

inline ibv_qp_init_attr SmallestQp(ibv_cq* cq) {
  ibv_qp_init_attr init{};
  init.send_cq = init.recv_cq = cq;
  init.cap = {1, 1, 1, 1, 0};
  init.qp_type = IBV_QPT_RC;
  return init;
}

// To the port itself. On RoCE that is by the second GID, which is the first of version 2.
inline bool FindOwnPath(ibv_context* context, ibv_ah_attr& path) {
  ibv_port_attr port{};
  if (ibv_query_port(context, 1, &port) != 0) return false;
  path.port_num = 1;
  path.dlid = port.lid;
  if (port.link_layer != IBV_LINK_LAYER_ETHERNET) return true;
  path.is_global = path.grh.hop_limit = path.grh.sgid_index = 1;
  return ibv_query_gid(context, 1, 1, &path.grh.dgid) == 0;
}

inline bool Move(ibv_qp* qp, ibv_qp_state state, int mask, ibv_qp_attr attr = {}) {
  attr.qp_state = state;
  attr.port_num = 1;
  return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0;
}

inline bool MoveToInit(ibv_qp* qp) {
  return Move(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

// From INIT to RTS. `attr` may have the timeout and the counts of retries.
inline bool Connect(ibv_qp* qp, const ibv_ah_attr& path, uint32_t peer_number,
                    ibv_qp_attr attr = {}) {
  attr.path_mtu = IBV_MTU_1024;
  attr.ah_attr = path;
  attr.dest_qp_num = peer_number;
  return Move(qp, IBV_QPS_RTR,
              IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
              attr) &&
         Move(qp, IBV_QPS_RTS,
              IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                  IBV_QP_MAX_QP_RD_ATOMIC,
              attr);
}
