// Commands to mlx5's firmware, as DEVX carries them in an inbox, put in verbs' terms.
#pragma once

#include <cstdint>
#include <optional>

#include "verbs/address.h"
#include "verbs/request.h"

namespace rdmashim::verbs {

// Of enum mlx5_cmd_op, those that the broker itself sends or looks for.
inline constexpr uint16_t kQueryHcaCap = 0x100;
inline constexpr uint16_t kQpToError = 0x507;
inline constexpr uint16_t kQueryQp = 0x50b;
inline constexpr uint16_t kCreateDct = 0x710;
inline constexpr uint16_t kQueryRoceAddress = 0x760;

// A command that has a QP's context, and the answer to QUERY_QP.
inline constexpr size_t kQpBoxBytes = 272;

enum class Link : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

// The fields of a path that firmware may read. Which of them it does depends on the link layer.
struct FirmwarePath {
  // With 0 for each field that is absent.
  [[nodiscard]] Path On(Link link) const;
  [[nodiscard]] bool NamesPeer() const { return dlid != 0 || dgid != Gid{}; }

  bool has_destination = false;  // if so, all but the P_Key index are there
  bool grh = false;
  uint16_t dlid = 0;
  Gid dgid{};
  uint8_t port = 0;
  std::optional<uint16_t> pkey_index{};
  std::optional<uint8_t> sgid_index{};
  std::optional<uint8_t> traffic_class{};
  std::optional<uint8_t> service_level{};  // on InfiniBand
  std::optional<uint8_t> dscp{};           // on RoCE v2, in place of the traffic class
  std::optional<uint8_t> priority{};       // on RoCE, in place of the service level
};

struct Inbox {
  // Nothing if the request has no such parameter.
  static std::optional<Inbox> Of(const Request& request);
  // Whatever the method that it came by.
  static Inbox Parse(Bytes bytes);
  // The answer to QUERY_QP, as if it were a command that gave the QP all that it has.
  static Inbox ParseQueriedQp(Bytes outbox);

  uint16_t opcode = 0;
  const char* name = nullptr;   // null if the table lacks the opcode
  const char* fault = nullptr;  // why it cannot be vetted; if so, the rest may be absent
  Key method{};
  bool probe = false;  // a library sends it to see what the NIC can do, and does without

  Resource creates = Resource::kNone;
  std::optional<uint64_t> qp_type{};  // enum ib_uverbs_qp_type, of what it makes or serves
  uint32_t access = 0;                // the remote rights that it gives
  List<FirmwarePath, 3> paths{};      // of a QP, the primary and then the alternate

  // Of a QP's transition.
  std::optional<QpState> state{};
  uint32_t qp_number = 0;
  uint32_t peer_qp = 0;
  uint32_t next_send_psn = 0;
  uint32_t next_receive_psn = 0;
};

// Writes the GID index, traffic class and service level of the inbox's path number `which` back, as
// far as it has them. The inbox must have no fault.
void StoreFirmwarePath(size_t which, const FirmwarePath& path, std::span<std::byte> inbox);

// The port and the index that QUERY_ROCE_ADDRESS asks for.
std::pair<unsigned, unsigned> SlotOfRoceAddress(Bytes inbox);
void StoreRoceAddressIndex(uint16_t index, std::span<std::byte> inbox);

// The inbox of a command that names a QP and nothing else.
std::array<std::byte, 16> InboxForQp(uint16_t opcode, uint32_t qp_number);

// The number in the answer to CREATE_QP.
uint32_t CreatedQpNumber(Bytes outbox);

// The GID and its MAC in the answer to QUERY_ROCE_ADDRESS, as far as `outbox` has them.
std::span<std::byte> RoceAddressIn(std::span<std::byte> outbox);

}  // namespace rdmashim::verbs
