// connected QPS: connects that many QPs to themselves on the first device's second GID, says so,
// and holds them until its input ends.
#include <infiniband/verbs.h>

#include <iostream>

namespace {

bool ConnectOne(ibv_pd* pd, ibv_cq* cq, const ibv_ah_attr& path) {
  ibv_qp_init_attr init{};
  init.send_cq = init.recv_cq = cq;
  init.cap = {1, 1, 1, 1, 0};
  init.qp_type = IBV_QPT_RC;
  ibv_qp* qp = ibv_create_qp(pd, &init);
  if (qp == nullptr) return false;
  ibv_qp_attr attr{};
  attr.port_num = 1;
  attr.path_mtu = IBV_MTU_1024;
  attr.dest_qp_num = qp->qp_num;
  attr.ah_attr = path;
  const auto move = [&](ibv_qp_state state, int mask) {
    attr.qp_state = state;
    return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0;
  };
  return move(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) &&
         move(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) &&
         move(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                               IBV_QP_MAX_QP_RD_ATOMIC);
}

}  // namespace

int main(int argc, char** argv) {
  ibv_device** devices = ibv_get_device_list(nullptr);
  ibv_context* context =
      devices == nullptr || *devices == nullptr ? nullptr : ibv_open_device(*devices);
  ibv_ah_attr path{};
  path.is_global = path.port_num = path.grh.hop_limit = path.grh.sgid_index = 1;
  if (argc != 2 || context == nullptr || ibv_query_gid(context, 1, 1, &path.grh.dgid) != 0) {
    std::cerr << "usage: connected QPS, on a host with a RoCE device\n";
    return 2;
  }
  ibv_pd* pd = ibv_alloc_pd(context);
  ibv_cq* cq = ibv_create_cq(context, 1, nullptr, nullptr, 0);
  for (long left = strtol(argv[1], nullptr, 10); left > 0; --left) {
    if (ConnectOne(pd, cq, path)) continue;
    perror("connected");
    return 1;
  }
  std::cout << "connected\n" << std::flush;
  std::cin.get();
}
