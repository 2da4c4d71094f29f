// connected QPS: connects that many QPs to themselves on the first device, says so, and holds
// them until its input ends.
#include <iostream>

#include "bench/qp_states.h"

int main(int argc, char** argv) {
  ibv_device** devices = ibv_get_device_list(nullptr);
  ibv_context* context =
      devices == nullptr || *devices == nullptr ? nullptr : ibv_open_device(*devices);
  ibv_ah_attr path{};
  if (argc != 2 || context == nullptr || !FindOwnPath(context, path)) {
    std::cerr << "usage: connected QPS, on a host with an RDMA device\n";
    return 2;
  }
  ibv_pd* pd = ibv_alloc_pd(context);
  ibv_qp_init_attr init = SmallestQp(ibv_create_cq(context, 1, nullptr, nullptr, 0));
  for (long left = strtol(argv[1], nullptr, 10); left > 0; --left) {
    ibv_qp* qp = ibv_create_qp(pd, &init);
    if (qp != nullptr && MoveToInit(qp) && Connect(qp, path, qp->qp_num)) continue;
    perror("connected");
    return 1;
  }
  std::cout << "connected\n" << std::flush;
  std::cin.get();
}
