// Declarations in advance, for QPs that wait to be connected. docs/architecture.md, under "Who is
// at the other end", says why they are as good as a connect's own.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "broker/peers/agent_link.h"

namespace rdmashim::broker {

// Thread-safe. It must last until the broker exits.
class Advances {
 public:
  // The far node's reservations for one connect's tickets.
  struct Grant {
    control::Aim aim;     // of that connect
    std::string sandbox;  // for which they were made
    int64_t id;           // see control::QpPair::advance_id
  };

  // One QP's part in an advance. The QP's entry keeps it, so it cannot pass to a later QP of that
  // number. A reservation that has not been spent is withdrawn when its ticket goes.
  class Ticket {
   public:
    Ticket(Advances& advances, const control::Aim& aim, uint32_t number, bool firmware_has_said)
        : number(number), firmware_has_said(firmware_has_said), advances_(advances), aim_(aim) {}
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    [[nodiscard]] bool IsFor(const control::Aim& aim) const { return aim_.HasAddressesOf(aim); }

    const uint32_t number;
    const bool firmware_has_said;

   private:
    friend class Advances;
    Advances& advances_;
    const control::Aim aim_;
    std::shared_ptr<const Grant> grant_;  // guarded by the Advances' mutex
  };
  using Tickets = std::vector<std::shared_ptr<Ticket>>;

  // Says how far ahead one context declares. Not thread-safe.
  class Window {
   public:
    // For each connect that is declared. Returns how many of the QPs after this one should now have
    // tickets, or 0 if there is nothing to do.
    size_t After(uint32_t handle, const control::Aim& aim);

   private:
    control::Aim aim_;
    uint32_t handle_ = 0;
    size_t run_ = 0;  // of connects between those addresses, in the order of their handles
    size_t due_at_ = 0;
  };

  explicit Advances(AgentLink& agent) : agent_(agent) {}

  // `reserved` has some of the tickets' numbers, in their order.
  void Take(Grant grant, const Tickets& tickets, std::span<const uint32_t> reserved);
  // Returns the sandbox for which the far node holds the ticket's QP, if that is recent. The hold
  // then stays, as the QP may be about to receive.
  std::optional<std::string> Spend(Ticket& ticket, const control::Aim& aim);

 private:
  void Withdraw(Ticket& ticket);
  void SendWithdrawals();

  AgentLink& agent_;
  Mutex<LockRank::kPeers> mutex_;
  std::map<std::shared_ptr<const Grant>, std::vector<uint32_t>> unsent_ ABSL_GUARDED_BY(mutex_);
  bool is_sending_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmashim::broker
