#include "tenancy/addresses.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netpacket/packet.h>

#include <algorithm>
#include <span>

#include "tenancy/gid_choice.h"

namespace rdmashim::tenancy {
namespace {

constexpr size_t kPrefixBytes = 8;

bool IsDue(std::optional<Clock::time_point> read, Clock::duration age) {
  return !read || Clock::now() - *read >= age;
}

// A RoCE port has this GID for its netdev, even where IPv6 is off.
verbs::Gid DefaultGidOf(const sockaddr_ll& link) {
  const unsigned char* mac = link.sll_addr;
  return {0xfe,   0x80,   0,    0,    0,      0,      0,     0, static_cast<uint8_t>(mac[0] ^ 2),
          mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]};
}

void AddPort(LocalAddress local, const host::Port& port,
             std::map<control::Address, LocalAddress>& all) {
  local.is_roce = IsRoce(local.device, local.port);
  for (const verbs::Gid& gid : port.AssignedGids()) {
    local.source = {gid};
    all.try_emplace(local.source, local);
  }
  const auto lids = port.IsInfiniBand() ? port.AssignedLids() : std::nullopt;
  if (!lids) return;
  local.source = {port.GidAt(0).value_or(verbs::Gid{}), static_cast<uint16_t>(lids->first)};
  local.lid_mask = static_cast<uint16_t>(~(lids->second - lids->first));
  // The ports that share a LID are kept apart by their GIDs.
  all.try_emplace(local.source, local);
  all.try_emplace(AsPeer(local.source), local);
}

}  // namespace

control::Address AsPeer(control::Address source) {
  if (source.lid != 0) std::ranges::fill(std::span(source.gid).subspan(kPrefixBytes), 0);
  return source;
}

const std::map<control::Address, LocalAddress>& Addresses::OfPorts(Clock::duration age) {
  if (!IsDue(ports_read_, age)) return ports_;
  ports_.clear();
  has_iwarp_ = false;
  for (const host::RdmaDevice& device : host::ListRdmaDevices()) {
    has_iwarp_ |= device.iwarp;
    const std::optional<uint32_t> index = device.iwarp ? std::nullopt : restrack_.IndexOf(device);
    for (const host::Port& port : host::Port::AllOf(device)) {
      if (index) AddPort({device, *index, port.number()}, port, ports_);
    }
  }
  ports_read_ = Clock::now();
  return ports_;
}

const LocalAddress* Addresses::Find(const control::Address& peer, Clock::duration age) {
  const auto found = OfPorts(age).find(peer);
  return found == ports_.end() ? nullptr : &found->second;
}

void Addresses::ReadNetwork(Clock::duration age) {
  ifaddrs* first = nullptr;
  if (!IsDue(network_read_, age) || getifaddrs(&first) != 0) return;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  network_ = routable_ = over_infiniband_ = {};
  std::set<std::string> infiniband;  // the links come before the addresses
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & IFF_LOOPBACK) != 0) continue;
    if (one->ifa_addr->sa_family == AF_PACKET) {
      const auto& link = *reinterpret_cast<const sockaddr_ll*>(one->ifa_addr);
      if (link.sll_hatype == ARPHRD_INFINIBAND) infiniband.insert(one->ifa_name);
      if (link.sll_hatype == ARPHRD_ETHER) network_.insert(DefaultGidOf(link));
      continue;
    }
    const bool is_ipv4 = one->ifa_addr->sa_family == AF_INET;
    const auto ip = verbs::ParseSockaddr({reinterpret_cast<const std::byte*>(one->ifa_addr),
                                          is_ipv4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6)});
    if (!ip) continue;
    network_.insert(ip->gid);
    if (ip->gid[0] != 0xfe) routable_.insert(ip->gid);
    if (infiniband.contains(one->ifa_name)) over_infiniband_.insert(ip->gid);
  }
  network_read_ = Clock::now();
}

bool Addresses::IsForeign(const verbs::Gid& address,
                          const std::optional<std::set<verbs::Gid>>& otherwise) {
  const auto is_roce = [this](const verbs::Gid& gid, Clock::duration age) {
    const LocalAddress* local = Find({gid}, age);
    return local != nullptr && local->is_roce;
  };
  for (const auto age : {kRecent, kFresh}) {
    ReadNetwork(age);
    if (network_.contains(address)) return false;
  }
  const bool is_known = Find({address}, kRecent) != nullptr;
  return is_roce(address, is_known ? kRecent : kFresh) &&
         ((otherwise && !otherwise->contains(address)) ||
          std::ranges::any_of(network_, [&](const auto& own) { return is_roce(own, kRecent); }));
}

const std::set<verbs::Gid>& Addresses::Network() {
  ReadNetwork(kFresh);
  return network_;
}

std::vector<control::Address> Addresses::OfNetwork() {
  ReadNetwork(kFresh);
  std::set<control::Address> own;
  for (const auto& [address, local] : OfPorts(kFresh)) {
    if (local.is_roce && network_.contains(address.gid)) own.insert(address);
  }
  for (const verbs::Gid& ip : has_iwarp_ ? routable_ : over_infiniband_) own.insert({ip});
  return {own.begin(), own.end()};
}

}  // namespace rdmashim::tenancy
