#include "host/route.h"

#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <bit>

#include "host/netlink.h"

namespace rdmashim::host {

Route FindRoute(const std::array<uint8_t, 16>& peer,
                const std::optional<std::array<uint8_t, 16>>& source, const std::string& netdev) {
  UniqueFd link;
  return FindRouteOn(link, peer, source, netdev);
}

Route FindRouteOn(UniqueFd& link, const std::array<uint8_t, 16>& peer,
                  const std::optional<std::array<uint8_t, 16>>& source, const std::string& netdev) {
  if (!link) link = UniqueFd(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  const unsigned index = netdev.empty() ? 0 : if_nametoindex(netdev.c_str());
  if (!link || (index == 0 && !netdev.empty())) return {};
  const auto as_ipv6 = std::bit_cast<in6_addr>(peer);
  const bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&as_ipv6);
  const size_t skipped = is_ipv4 ? sizeof(in6_addr) - sizeof(in_addr) : 0;
  const auto bits = static_cast<uint8_t>(8 * (peer.size() - skipped));
  Attributes attributes;
  attributes.items.push_back({RTA_DST, BytesOf(peer).substr(skipped)});
  if (source) attributes.items.push_back({RTA_SRC, BytesOf(*source).substr(skipped)});
  if (index != 0) attributes.Add(RTA_OIF, index);
  rtmsg wanted{};
  wanted.rtm_family = is_ipv4 ? AF_INET : AF_INET6;
  wanted.rtm_dst_len = bits;
  wanted.rtm_src_len = source ? bits : 0;
  // Without this flag, IPv4 takes any address for a neighbour on the netdev that is named.
  wanted.rtm_flags = RTM_F_FIB_MATCH;
  const std::string request =
      Message{{0, RTM_GETROUTE, NLM_F_REQUEST, 0, 0}, BytesOf(wanted) + attributes.Bytes()}.Bytes();

  Route route = {Route::Kind::kNone};
  AskKernelEach(link, std::as_bytes(std::span(request)), 1, [&](size_t, std::string_view body) {
    rtmsg found{};
    body.remove_prefix(body.copy(reinterpret_cast<char*>(&found), sizeof found));
    route.kind = found.rtm_type == RTN_LOCAL ? Route::Kind::kLocal : Route::Kind::kOut;
    const Attributes of_route = Attributes::Parse(body);
    // if_indextoname would make a socket for this.
    ifreq out{};
    out.ifr_ifindex = static_cast<int>(of_route.Number(RTA_OIF).value_or(0));
    if (ioctl(link.get(), SIOCGIFNAME, &out) == 0) route.netdev = out.ifr_name;
    if (const std::string* gateway = of_route.Find(RTA_GATEWAY)) {
      route.gateway = peer;  // for the prefix of an IPv4 address
      gateway->copy(reinterpret_cast<char*>(route.gateway->data()) + skipped,
                    peer.size() - skipped);
    }
  });
  return link ? route : Route();
}

std::optional<uint32_t> MtuOf(const std::string& netdev) {
  const UniqueFd any(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  netdev.copy(request.ifr_name, sizeof request.ifr_name - 1);
  if (ioctl(any.get(), SIOCGIFMTU, &request) != 0) return std::nullopt;
  return request.ifr_mtu;
}

}  // namespace rdmashim::host
