#include "tenancy/kernel_connections.h"

#include <utility>

namespace rdmashim::tenancy {

std::set<control::Aim> KernelConnections::Of(const std::set<uint32_t>& devices) {
  auto known = std::exchange(peer_qps_, {});
  std::set<control::Aim> aims;
  for (const uint32_t device : devices) {
    for (const TrackedCmId& id : restrack_.CmIds(device)) {
      if (!id.of_kernel || id.peer.IsAny()) continue;
      // It is 0 until the peer has answered.
      uint32_t peer_qp = known[{device, id.id}];
      if (peer_qp == 0 && id.qp != 0)
        peer_qp =
            restrack_.FindQp(device, id.port, id.qp).value_or(TrackedQp()).peer_qp.value_or(0);
      peer_qps_[{device, id.id}] = peer_qp;
      aims.insert({{id.source.gid}, {id.peer.gid}, peer_qp});
    }
  }
  return aims;
}

}  // namespace rdmashim::tenancy
