// What brokers and their node's agent say to each other about peers. docs/architecture.md, under
// "Who is at the other end", has the whole exchange.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fields.h"
#include "verbs/address.h"

namespace rdmashim::control {

// A node has an agent if it has the site's key, whether or not that agent runs at the moment.
inline constexpr const char* kAgentKeyPath = "/etc/rdmashim/agent.key";
// Only root can use these two.
inline constexpr const char* kAgentSocket = "/run/rdmashim-agent/brokers";
inline constexpr const char* kAgentLease = "/run/rdmashim-agent/lease";
// Is there while pods must have their own addresses confirmed before they use them.
inline constexpr const char* kAgentClaimsAddresses = "/run/rdmashim-agent/claims-addresses";

// The content of kAgentLease. What an agent has told a broker holds only until then.
struct Lease {
  uint64_t incarnation = 0;  // of the agent
  int64_t until_ns = 0;      // by CLOCK_BOOTTIME
};

// A port's address: a GID, or within an InfiniBand subnet a LID beside the subnet's prefix.
struct Address {
  auto operator<=>(const Address&) const = default;

  // As rdma.peers writes it.
  [[nodiscard]] std::string Text() const;

  verbs::Gid gid{};
  uint16_t lid = 0;

  RDMASHIM_FIELDS(gid, lid)
};

// All that a receiving QP checks of a packet, and so what one owner at a time may have on a node.
struct Aim {
  auto operator<=>(const Aim&) const = default;

  Address source{};
  Address peer{};
  uint32_t peer_qp = 0;

  RDMASHIM_FIELDS(source, peer, peer_qp)
};

// A sandbox at an address, as one of this node's sees it.
struct Peer {
  bool operator==(const Peer&) const = default;

  Address address{};
  std::string sandbox{};
  std::string names{};   // see policy::NamesOf; empty once it has gone
  bool is_sole = false;  // it has the address to itself, so a connect need not be declared

  RDMASHIM_FIELDS(address, sandbox, names, is_sole)
};

// From a broker, whenever a field but `peers` has changed. It is also the answer to an
// AnnouncementRequest, which an agent sends to each broker when it starts.
struct Announcement {
  std::string sandbox{};
  std::vector<std::string> entries{};  // of its rdma.peers, those for which NamesOwners holds
  std::vector<Address> addresses{};    // that are a pod's alone
  std::vector<Peer> peers{};           // of its QPs that an owner's name has allowed

  RDMASHIM_FIELDS(sandbox, entries, addresses, peers)
};
struct AnnouncementRequest {
  bool unused = false;

  RDMASHIM_FIELDS(unused)
};

// From a broker, while a command waits.
struct Question {
  enum class Of : uint8_t {
    kAddress,  // who is there at all
    kQp,       // whose is aim.peer_qp; with `own_qp`, this is a declaration
    kTcpPort,  // on iWARP, where aim.peer_qp is a TCP port
    kCount,
  };

  std::string sandbox{};
  Of of = Of::kAddress;
  Aim aim{};
  std::optional<uint32_t> own_qp{};  // which the kernel has shown to be the sandbox's
  bool holds_aim = false;            // so the far QP's own connect need not be declared

  RDMASHIM_FIELDS(sandbox, of, aim, own_qp, holds_aim)
};
// The answer to a Question is a Peer. It has no names if the owner is a stranger, or there is none.

// From the agent. The broker ends each QP that its rules then refuse.
struct SetPeers {
  uint64_t incarnation = 0;  // what an earlier one has said no longer holds
  std::vector<Peer> peers{};

  RDMASHIM_FIELDS(incarnation, peers)
};

// From the agent or from another broker. The broker ends its QPs that have this aim, and hands the
// hold to `successor`.
struct Yield {
  Aim aim{};
  std::string successor{};  // an encoded tenancy::Holder

  RDMASHIM_FIELDS(aim, successor)
};

// For a QP whose creator the kernel does not name. The answer's `yes` says whether it is the
// sandbox's.
struct HasQp {
  uint32_t device_index = 0;
  uint32_t number = 0;

  RDMASHIM_FIELDS(device_index, number)
};

struct Done {
  bool yes = true;

  RDMASHIM_FIELDS(yes)
};

}  // namespace rdmashim::control
