// Sends rdma_cm commands down an fd that the broker opened.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <cstdint>
#include <span>

#include "broker/notify/listener.h"
#include "verbs/request.h"

namespace rdmashim::broker {

struct CmChannel {
  int fd;

  // Runs a program's request, with the broker's own addresses in place of the program's.
  // `other_fd` stands in for Role::kChannel. Never blocks for an event.
  [[nodiscard]] Result Run(const verbs::Request& request, std::span<std::byte> response,
                           int other_fd) const;

  // The id's addresses and device. The port is 0 while it has no device.
  [[nodiscard]] Result Query(uint32_t id, rdma_ucm_query_addr_resp& addresses) const;

  // Turns a connection request away.
  [[nodiscard]] Result SetTypeOfService(uint32_t id, uint8_t value) const;
  void Reject(uint32_t id) const;

  [[nodiscard]] Result Disconnect(uint32_t id) const;
  // Whether the id has sent a request that has had no answer, and which the kernel will repeat.
  [[nodiscard]] bool IsConnecting(uint32_t id) const;

  // What Query would say of a new id that was bound to this address, on any free port.
  [[nodiscard]] static Result TryBind(verbs::Bytes sockaddr, rdma_ucm_query_addr_resp& addresses);
};

}  // namespace rdmashim::broker
