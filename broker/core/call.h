// What the code that serves one call has to work with.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "audit/auditor.h"
#include "base/event_loop.h"
#include "base/keyed_mutex.h"
#include "broker/core/config.h"
#include "broker/core/listener.h"
#include "broker/core/netlink_sockets.h"
#include "broker/core/sessions.h"
#include "broker/ledger/ledger.h"

namespace rdmashim::broker {

struct Sandbox {
  Sandbox(std::string id, Config settled, std::optional<audit::AuditLog> log)
      : config(std::move(settled)),

        auditor(std::move(id), config.policy_hash, std::move(log), config.policy.audit_all()),
        ledger(config.policy, config.sees_all()),
        sessions(loop) {}

  const Config config;

  audit::Auditor auditor;
  EventLoop loop;
  Ledger ledger;
  Sessions sessions;
  NetlinkSockets netlink_sockets;
  KeyedMutex cm_ids;

  // The rdma_cm ids that have been given a type of service. The kernel cannot be asked.
  std::mutex classed_ids_mutex;
  absl::flat_hash_set<uint32_t> classed_ids;
};

struct Call {
  Sandbox& sandbox;
  std::shared_ptr<const Listener> listener;  // a container has one for each `exec` too
  Notification notification;
  int fd;
  uint64_t operand;
  std::shared_ptr<Session> session;  // if the op has one
  size_t slot;

  [[nodiscard]] int open_flags() const { return fd; }  // for Op::kOpenNode
  [[nodiscard]] protocol::Slot& mailbox() const { return session->mailbox().slots[slot]; }
  void Reply(Result result) const { listener->Reply(notification.id, result); }

  // Lets the kernel run the call if `refusal` is 0.
  void ContinueUnless(Result refusal) const;
  // kAborted if the call is over, so that what was read may be another thread's.
  [[nodiscard]] absl::StatusOr<Credentials> ReadCredentials() const;
  // Leaves a line for the shim to show. Without a session it goes to the broker's own stderr.
  void LeaveMessage(std::string_view message) const;
};

}  // namespace rdmashim::broker
