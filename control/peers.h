// What brokers and their node's agent say to each other about peers. docs/architecture.md, under
// "Who is at the other end", has the whole exchange.
#pragma once

#include <algorithm>
#include <compare>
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
  bool operator==(const Aim&) const = default;
  // By number first, as most of a job's aims have the same addresses.
  std::strong_ordering operator<=>(const Aim& other) const {
    return std::tie(peer_qp, peer, source) <=> std::tie(other.peer_qp, other.peer, other.source);
  }
  [[nodiscard]] bool HasAddressesOf(const Aim& other) const {
    return peer == other.peer && source == other.source;
  }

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

// More QPs that are known to be a sandbox's, and that it expects to connect to the same owner.
struct Advance {
  bool operator==(const Advance&) const = default;

  int64_t id = 0;  // which their withdrawal repeats; CLOCK_BOOTTIME before they were declared
  std::vector<uint32_t> qps{};

  RDMASHIM_FIELDS(id, qps)
};
inline constexpr size_t kMostAdvances = 256;  // QPs in one

// A QP that is about to be aimed.
struct QpPair {
  bool operator==(const QpPair&) const = default;

  uint32_t peer_qp = 0;
  // With it, this is a declaration. The kernel has shown that QP to be the sandbox's.
  std::optional<uint32_t> own_qp{};
  bool holds_aim = false;   // so the far QP's own connect need not be declared
  int64_t own_advance = 0;  // the id of the one that `own_qp` was in, if any
  Advance advance{};

  RDMASHIM_FIELDS(peer_qp, own_qp, holds_aim, own_advance, advance)
};
inline constexpr size_t kMostConnects = 256;  // in one question

// From a broker, for all the commands that wait to connect between two addresses.
struct Question {
  enum class Of : uint8_t {
    kAddress,     // who is there at all
    kQp,          // whose is each peer_qp
    kTcpPort,     // on iWARP, where each peer_qp is a TCP port
    kWithdrawal,  // the QPs of each `advance` have gone, or have other peers
    kCount,
  };

  [[nodiscard]] bool IsWellFormed() const {
    return of < Of::kCount && !connects.empty() && connects.size() <= kMostConnects &&
           std::ranges::all_of(
               connects, [](const QpPair& one) { return one.advance.qps.size() <= kMostAdvances; });
  }

  [[nodiscard]] size_t CountConnects() const { return of == Of::kWithdrawal ? 0 : connects.size(); }

  std::string sandbox{};
  Of of = Of::kAddress;
  Address source{};
  Address peer{};
  std::vector<QpPair> connects{};

  RDMASHIM_FIELDS(sandbox, of, source, peer, connects)
};

// What has become of one connect of a question.
struct Finding {
  std::optional<uint32_t> owner{};  // an index among the answer's owners; none for a stranger
  std::string failure{};
  std::vector<uint32_t> reserved{};  // those of its advance that are now held for the owner

  RDMASHIM_FIELDS(owner, failure, reserved)
};

// The answer to a Question.
struct Owners {
  std::vector<Peer> owners{};
  std::vector<Finding> findings{};

  RDMASHIM_FIELDS(owners, findings)
};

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

// From the agent, for reservations that are withdrawn or whose QPs have gone. Only the broker can
// tell that no other QP rests on one.
struct DropReservations {
  std::vector<Aim> aims{};

  RDMASHIM_FIELDS(aims)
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
