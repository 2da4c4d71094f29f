// What a sandbox gets when it asks for a NETLINK_RDMA socket: one end of a Unix socket pair, at
// whose other end the broker answers.
//
// Both ends are bound to abstract names that are just as long as a netlink address. So the shim
// knows such a socket by any address that the kernel reports for it, and keeps no table.
#pragma once

#include <linux/netlink.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>

namespace rdmashim::protocol {

struct NetlinkName {
  enum class End : char { kProgram = 'p', kBroker = 'b' };

  constexpr bool operator==(const NetlinkName&) const = default;

  sa_family_t family = AF_UNIX;
  std::array<char, 5> tag = {'\0', 'r', 'd', 'm', 'a'};
  End end = End::kProgram;
  uint32_t port = 0;
};
static_assert(sizeof(NetlinkName) == sizeof(sockaddr_nl));

}  // namespace rdmashim::protocol
