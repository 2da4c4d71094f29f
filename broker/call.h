// What the code that serves one call has to work with.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "broker/event_loop.h"
#include "broker/grant.h"
#include "broker/keyed_mutex.h"
#include "broker/ledger.h"
#include "broker/listener.h"
#include "broker/sessions.h"
#include "policy/policy.h"
#include "policy/verdict.h"
#include "protocol/handshake.h"
#include "sandbox/landlock.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// All that start-up settles.
struct Config {
  policy::Policy policy;
  std::vector<uint64_t> fingerprints;  // of the policy's path and text
  Grant grant;
  std::vector<protocol::NodePattern> guarded;
  std::optional<sandbox::Fence> fence;
};

struct Sandbox {
  Sandbox(Config settled, UniqueFd listener_fd)
      : config(std::move(settled)),
        listener(std::move(listener_fd)),
        ledger(config.policy.limits),
        sessions(loop) {}

  const Config config;
  const Listener listener;
  EventLoop loop;
  Ledger ledger;
  Sessions sessions;
  KeyedMutex cm_ids;
};

struct Call {
  Sandbox& sandbox;
  Ticket ticket;
  int fd;
  uint64_t operand;
  std::shared_ptr<Session> session;  // if the op has one
  size_t slot;

  [[nodiscard]] protocol::Slot& mailbox() const { return session->mailbox().slots[slot]; }
  void Reply(Result result) const { sandbox.listener.Reply(ticket.id, result); }

  // Leaves a line for the shim to show, and returns -error.
  [[nodiscard]] Result Fail(int error, std::string_view message) const;
  [[nodiscard]] Result Refuse(const policy::Verdict& verdict, const verbs::Request& request) const;
};

// The broker's private copy of a slot's request, decoded and judged.
class VettedRequest {
 public:
  using Decoder = verbs::DecodeError (*)(verbs::Bytes, verbs::Request&);

  VettedRequest(const Call& call, Decoder decode);
  VettedRequest(const VettedRequest&) = delete;
  VettedRequest& operator=(const VettedRequest&) = delete;
  ~VettedRequest() = default;

  // 0 if the request may go on.
  [[nodiscard]] Result refusal() const { return refusal_; }
  [[nodiscard]] const verbs::Request& request() const { return request_; }

 private:
  std::vector<std::byte> bytes_;
  verbs::Request request_;
  Result refusal_ = 0;
};

}  // namespace rdmashim::broker
