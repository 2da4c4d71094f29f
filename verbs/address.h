// The addresses that rdma_cm commands and paths carry.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "verbs/abi.h"
#include "verbs/text.h"

namespace rdmashim::verbs {

// A GID. An IP address is its RoCE v2 GID, so IPv4 is ::ffff:a.b.c.d.
using Gid = std::array<uint8_t, 16>;

struct Endpoint {
  Gid gid{};
  uint16_t port = 0;

  // Whether it names no device: the wildcard or the loopback address.
  [[nodiscard]] bool IsAny() const;
};

// Reads a sockaddr of family AF_INET, AF_INET6 or AF_IB.
std::optional<Endpoint> ParseSockaddr(Bytes sockaddr);

// Copies such a sockaddr so that it asks for any port, and returns its size. `copy` must be zeroed,
// and as large as a sockaddr_storage.
size_t CopyWithoutPort(Bytes sockaddr, std::span<std::byte> copy);

bool IsIpv4(const Gid& gid);
void AddGid(Text& text, const Gid& gid);

}  // namespace rdmashim::verbs
