// RDMA netlink: a sandbox gets a socket to the broker, which shows it only its own devices.
#pragma once

#include "broker/rdma/bare_netlink.h"
#include "broker/rdma/netlink_sockets.h"
#include "broker/session/call.h"
#include "broker/session/sessions.h"
#include "broker/stages/config.h"
#include "broker/stages/record.h"
#include "sysfs_overlay/netlink_view.h"

namespace rdmashim::broker {

// Thread-safe.
class NetlinkService {
 public:
  NetlinkService(const Config& config, Sessions& sessions, BareNetlink& bare, Recorder recorder)
      : config_(config), sessions_(sessions), bare_(bare), recorder_(recorder) {}

  // The trapped socket(AF_NETLINK, type, NETLINK_RDMA).
  void Open(const Call& call, int type, bool from_shim);

 private:
  [[nodiscard]] sysfs::NetlinkView ViewFor(const Call& call) const;

  const Config& config_;
  Sessions& sessions_;
  BareNetlink& bare_;
  const Recorder recorder_;
  NetlinkSockets sockets_;
};

}  // namespace rdmashim::broker
