// Sends rdma_cm commands down an fd that the broker opened.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <span>

#include "broker/notify/listener.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// Of enum rdma_cm_event_type, which no header of the kernel's has.
namespace cm_event {
inline constexpr uint32_t kAddressResolved = 0;
inline constexpr uint32_t kAddressError = 1;
inline constexpr uint32_t kRouteResolved = 2;
inline constexpr uint32_t kConnectRequest = 4;
inline constexpr uint32_t kConnectResponse = 5;
inline constexpr uint32_t kRejected = 8;
inline constexpr uint32_t kEstablished = 9;
inline constexpr uint32_t kMulticastJoin = 12;
}  // namespace cm_event

// A QUERY, or an INIT_QP_ATTR.
struct CmQuestion {
  uint16_t command;
  uint16_t size;      // of the response
  uint32_t argument;  // the option, or the QP state
};

struct CmChannel {
  int fd;

  // Runs a program's request, with the broker's own addresses in place of the program's.
  // `other_fd` stands in for Role::kChannel. Never blocks for an event.
  [[nodiscard]] Result Run(const verbs::Request& request, std::span<std::byte> response,
                           int other_fd) const;

  // The id's addresses and device. The port is 0 while it has no device.
  [[nodiscard]] Result Query(uint32_t id, rdma_ucm_query_addr_resp& addresses) const;

  [[nodiscard]] Result Ask(uint32_t id, const CmQuestion& question, void* response) const;

  [[nodiscard]] Result SetTypeOfService(uint32_t id, uint8_t value) const;
  // Turns a connection request away.
  void Reject(uint32_t id) const;

  [[nodiscard]] Result Disconnect(uint32_t id) const;
  // Whether the id has sent a request that has had no answer, and which the kernel will repeat.
  [[nodiscard]] bool IsConnecting(uint32_t id) const;

  // What Query would say of a new id that was bound to this address, on any free port.
  [[nodiscard]] static Result TryBind(verbs::Bytes sockaddr, rdma_ucm_query_addr_resp& addresses);
};

}  // namespace rdmashim::broker
