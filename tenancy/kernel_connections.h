// The connections that the kernel has made for itself with rdma_cm over RoCE: NVMe over Fabrics,
// NFS, iSER, Lustre and the like. Netlink gives the peer's address of no other.
#pragma once

#include <map>
#include <set>

#include "control/peers.h"
#include "tenancy/restrack.h"

namespace rdmashim::tenancy {

// Not thread-safe.
class KernelConnections {
 public:
  // Reads them afresh.
  std::set<control::Aim> Of(const std::set<uint32_t>& devices);

 private:
  Restrack restrack_;
  // By device and rdma_cm id, as each costs a firmware command.
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> peer_qps_;
};

}  // namespace rdmashim::tenancy
