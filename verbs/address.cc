#include "verbs/address.h"

#include <arpa/inet.h>
#include <endian.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>

namespace rdmashim::verbs {
namespace {

constexpr size_t kIpv4Offset = 12;
constexpr Gid kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

// struct sockaddr_ib, which the kernel keeps in a private header.
struct SockaddrIb {
  uint16_t family;
  uint16_t pkey;
  uint32_t flowinfo;
  Gid gid;
  uint64_t service_id;
  uint64_t service_id_mask;
  uint64_t scope_id;
};

}  // namespace

bool IsIpv4(const Gid& gid) {
  return std::equal(gid.begin(), gid.begin() + kIpv4Offset, kIpv4Prefix.begin());
}

bool IsLinkLocal(const Gid& gid) { return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80; }

bool SameSubnet(const Gid& one, const Gid& other) {
  return std::equal(one.begin(), one.begin() + sizeof(Gid) / 2, other.begin());
}

bool Endpoint::IsAny() const {
  if (IsIpv4(gid)) return gid == kIpv4Prefix || gid[kIpv4Offset] == 127;
  Gid loopback{};
  loopback.back() = 1;
  return gid == Gid{} || gid == loopback;
}

Path ParsePath(const Param& param, Bytes value) {
  // The two structs name their members alike, but one nests the global route.
  const auto read = [](const auto& route, const auto& local) {
    return Path{Load<Gid>(BytesOf(route.dgid)),
                local.dlid,
                local.is_global != 0,
                route.sgid_index,
                route.traffic_class,
                local.sl,
                local.port_num};
  };
  const auto dest = Load<ib_uverbs_qp_dest>(value);
  const auto handle = Load<ib_uverbs_ah_attr>(value);
  return param.format == Format::kQpDest ? read(dest, dest) : read(handle.grh, handle);
}

void StorePath(const Param& param, const Path& path, std::span<std::byte> value) {
  const auto write = [&](auto& route, auto& local) {
    route.sgid_index = path.sgid_index;
    route.traffic_class = path.traffic_class;
    local.sl = path.service_level;
    Store(value, local);
  };
  auto dest = Load<ib_uverbs_qp_dest>(value);
  auto handle = Load<ib_uverbs_ah_attr>(value);
  param.format == Format::kQpDest ? write(dest, dest) : write(handle.grh, handle);
}

std::optional<Endpoint> ParseSockaddr(Bytes sockaddr) {
  switch (Load<sa_family_t>(sockaddr)) {
    case AF_INET: {
      const auto address = Load<sockaddr_in>(sockaddr);
      Endpoint endpoint{kIpv4Prefix, ntohs(address.sin_port)};
      std::memcpy(&endpoint.gid[kIpv4Offset], &address.sin_addr, sizeof address.sin_addr);
      return endpoint;
    }
    case AF_INET6: {
      const auto address = Load<sockaddr_in6>(sockaddr);
      return Endpoint{Load<Gid>(BytesOf(address.sin6_addr)), ntohs(address.sin6_port)};
    }
    case AF_IB: {
      const auto address = Load<SockaddrIb>(sockaddr);
      return Endpoint{address.gid,
                      static_cast<uint16_t>(be64toh(address.service_id & address.service_id_mask))};
    }
    default:
      return std::nullopt;
  }
}

size_t CopyWithoutPort(Bytes sockaddr, std::span<std::byte> copy) {
  const auto store = [&](const auto& address) {
    std::memcpy(copy.data(), &address, sizeof address);
    return sizeof address;
  };
  const auto family = Load<sa_family_t>(sockaddr);
  if (family == AF_IB) {
    auto address = Load<SockaddrIb>(sockaddr);
    address.service_id = address.service_id_mask = 0;
    return store(address);
  }
  auto address = Load<sockaddr_in6>(sockaddr);
  address.sin6_port = 0;  // where sin_port is too
  return family == AF_INET ? store(Load<sockaddr_in>(BytesOf(address))) : store(address);
}

void AddGid(Text& text, const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> name{};
  const auto [family, offset] =
      IsIpv4(gid) ? std::pair(AF_INET, kIpv4Offset) : std::pair(AF_INET6, size_t{0});
  text.Add("%s", inet_ntop(family, &gid[offset], name.data(), name.size()));
}

}  // namespace rdmashim::verbs
