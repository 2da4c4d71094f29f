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
  // One QP's part in an advance. The QP's entry keeps it, so it cannot pass to a later QP of that
  // number. The far node's reservation is withdrawn when it goes.
  class Ticket {
   public:
    Ticket(Advances& advances, const control::Aim& aim, int64_t id, uint32_t number,
           bool firmware_has_said)
        : aim(aim),
          id(id),
          number(number),
          firmware_has_said(firmware_has_said),
          advances_(advances) {}
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    const control::Aim aim;  // of the connect with which it is declared
    const int64_t id;        // see control::Advance
    const uint32_t number;
    const bool firmware_has_said;

   private:
    friend class Advances;
    Advances& advances_;
    std::shared_ptr<const std::string> reserved_for_;  // guarded by the Advances' mutex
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

  // `answer.reserved` has some of the tickets' numbers, in their order.
  void NoteReserved(const Tickets& tickets, const AgentLink::Answer& answer);
  // Whether the far node is known to hold the ticket's QP for that sandbox.
  bool IsReservedFor(const Ticket& ticket, const std::string& sandbox);

 private:
  struct Withdrawals {
    std::map<int64_t, std::vector<uint32_t>> numbers;  // by the id of their advance
    int failures = 0;
  };
  using Unsent = std::map<control::Aim, Withdrawals>;  // with no peer_qp

  void Withdraw(const Ticket& ticket);
  void SendWithdrawals();
  // Leaves those that have not been answered.
  void Send(const control::Aim& addresses, Withdrawals& withdrawals);

  AgentLink& agent_;
  Mutex<LockRank::kPeers> mutex_;
  Unsent unsent_ ABSL_GUARDED_BY(mutex_);
  bool is_sending_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmashim::broker
