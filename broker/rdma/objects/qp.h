// What the broker knows of one QP. It runs every modify_qp, so it knows where each one points.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/time/time.h"
#include "audit/auditor.h"
#include "broker/peers/peers.h"
#include "broker/rdma/objects/source.h"
#include "control/connection.h"
#include "host/port.h"
#include "policy/words.h"
#include "verbs/address.h"
#include "verbs/firmware.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// The process that a connection is put down to.
struct Owner {
  audit::Identity identity;
  std::shared_ptr<audit::Auditor> auditor;
  uint64_t member;                             // Member::id, whose layers it is judged by
  std::shared_ptr<const void> keeps_member{};  // so that a change of policy still finds it
  absl::Time began = absl::Now();
};

struct SequenceNumbers {
  bool operator==(const SequenceNumbers&) const = default;

  uint32_t sent = 0;
  uint32_t received = 0;
};

// What the driver has said of a QP.
struct Look {
  absl::Time time{};
  verbs::QpState state = verbs::QpState::kReset;
  std::optional<SequenceNumbers> numbers{};
};

// All that decides whether a policy allows a QP. Some drivers keep a path through a reset, and take
// the program's word for the present state, so nothing here is forgotten until it is replaced.
struct QpSettings {
  auto operator<=>(const QpSettings&) const = default;

  // The types that it can be of. The kernel takes a peer's number only for a connected one.
  uint32_t types = policy::kUnconnectedTypes;
  uint32_t access = 0;  // unless rdma_cm proposed it
  std::optional<verbs::Path> path{};
  std::optional<verbs::Path> alternate_path{};
  std::optional<uint16_t> pkey_index{};
  std::optional<uint16_t> alternate_pkey_index{};
};

struct Qp {
  // Takes in a modify_qp, as if it had succeeded.
  void Modify(const verbs::Request& request, bool rights_were_proposed);
  // The same for a DEVX command, or for what firmware says of the QP.
  void Modify(const verbs::Inbox& inbox, const host::RdmaDevice& device);
  // As firmware has made it, or reports it. A later command cannot change that.
  void SetType(std::optional<uint64_t> known);

  // Whether it may carry packets.
  [[nodiscard]] bool IsLive() const {
    return state >= verbs::QpState::kRtr && state != verbs::QpState::kError;
  }
  [[nodiscard]] bool HasConnectedType() const {
    return (settings.types & policy::kUnconnectedTypes) == 0;
  }
  [[nodiscard]] bool IsConnected() const { return IsLive() && HasConnectedType() && settings.path; }
  [[nodiscard]] bool AwaitsPeer() const {
    return state < verbs::QpState::kRtr && (number || firmware_number) &&
           (type & policy::kUnconnectedTypes) == 0;
  }

  std::shared_ptr<const Owner> owner;
  absl::Time since{};                             // when it was connected, or else made
  verbs::QpState state = verbs::QpState::kReset;  // as last commanded; it may have failed since
  QpSettings settings{};
  std::optional<control::PathValues> asked{};  // for its path, where [rdma.set] has had a say
  std::optional<uint32_t> peer_qp{};
  std::shared_ptr<const FarEnds>
      far_ends{};  // with their holds; null if nothing has asked for them
  std::shared_ptr<Advances::Ticket> ticket{};  // until it has another peer
  // Once DEVX has made or changed it. Only firmware then knows its state, under this number.
  std::optional<uint32_t> firmware_number{};
  bool type_is_certain = false;

  // On the shim's word, unless DEVX made it.
  std::optional<uint32_t> number{};
  uint32_t type = 0;
  bool unused = false;  // `learn` has counted its creation, and no command has modified it

  SequenceNumbers first{};                  // as the program set them
  std::optional<SequenceNumbers> latest{};  // when somebody last looked
  absl::Time still_since{};                 // when they were first seen to be so

  // Of its connection, for `why`.
  std::shared_ptr<const Source> source{};
  std::optional<uint32_t> mtu{};
  pid_t thread = 0;                 // that has last modified it
  std::optional<Look> last_look{};  // taken as it is about to end
};

// A QP that fails or goes before it has been modified was only made to look around.
void WithdrawFromLearning(const Owner& owner, uint32_t type, const host::RdmaDevice& device);

bool IsModifyQp(const verbs::Request& request);
verbs::Link RoceVersionOf(const host::Port& port, const verbs::FirmwarePath& path);

}  // namespace rdmashim::broker
