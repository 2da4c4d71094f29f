// The addresses that rdma_cm commands and paths carry.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/text.h"
#include "verbs/abi.h"
#include "verbs/schema.h"

namespace rdmashim::verbs {

// A GID. An IP address is its RoCE v2 GID, so IPv4 is ::ffff:a.b.c.d.
using Gid = std::array<uint8_t, 16>;

struct Endpoint {
  Gid gid{};
  uint16_t port = 0;

  // Whether it names no device: the wildcard or the loopback address.
  [[nodiscard]] bool IsAny() const;
};

// Where packets go, and how.
struct Path {
  auto operator<=>(const Path&) const = default;

  Gid dgid{};
  uint16_t dlid = 0;
  bool is_global = false;
  uint8_t sgid_index = 0;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint8_t port = 0;
  bool only_dscp = false;  // the traffic class lacks its two low bits, which the NIC sets
};

// Reads a parameter in Role::kPath.
Path ParsePath(const Param& param, Bytes value);
// Writes its GID index, traffic class and service level back.
void StorePath(const Param& param, const Path& path, std::span<std::byte> value);

// struct ib_path_rec_data, with the record as it travels: big-endian.
struct PathRecord {
  [[nodiscard]] uint8_t service_level() const { return qos_and_service_level[1] & 0xf; }
  void set_service_level(uint8_t level) {
    qos_and_service_level[1] = static_cast<uint8_t>((qos_and_service_level[1] & 0xf0) | level);
  }

  uint32_t flags;
  uint32_t reserved;
  uint64_t service_id;
  Gid dgid;
  Gid sgid;
  uint16_t dlid;
  uint16_t slid;
  uint32_t flow_and_hops;
  uint8_t traffic_class;
  uint8_t paths;
  uint16_t pkey;
  std::array<uint8_t, 2> qos_and_service_level;
  std::array<uint8_t, 10> rest;
};

// Reads a sockaddr of family AF_INET, AF_INET6 or AF_IB.
std::optional<Endpoint> ParseSockaddr(Bytes sockaddr);

// Copies such a sockaddr so that it asks for any port, and returns its size. `copy` must be zeroed,
// and as large as a sockaddr_storage.
size_t CopyWithoutPort(Bytes sockaddr, std::span<std::byte> copy);

bool IsIpv4(const Gid& gid);
bool IsLinkLocal(const Gid& gid);
bool SameSubnet(const Gid& one, const Gid& other);
void AddGid(Text& text, const Gid& gid);

}  // namespace rdmashim::verbs
