// A broker's side of its node's agent: what it asks, and what it has been told.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "control/messages.h"

namespace rdmashim::broker {

// Thread-safe. Errors name the agent, and are for the program's user.
class AgentLink {
 public:
  using Key = std::pair<control::Address, std::string>;  // and a sandbox there

  // Longer than a round trip to a busy node. A slower answer holds up no other connect.
  static constexpr std::chrono::milliseconds kLongestGathering{20};

  explicit AgentLink(std::string sandbox, std::string socket = control::kAgentSocket,
                     std::chrono::milliseconds gathering = kLongestGathering)
      : sandbox_(std::move(sandbox)), socket_(std::move(socket)), gathering_(gathering) {}

  // These two change the announcement. The entries only ever grow.
  void Want(const std::vector<std::string>& entries);
  void SetAddresses(std::vector<control::Address> addresses);
  control::Announcement Announcement();
  // Does nothing if the agent has taken the latest one.
  absl::Status Announce();
  // Whether an announcement with this address has been taken.
  bool HasConfirmed(const control::Address& address);

  // Whether "job" is the only entry that any of the sandbox's rules has had.
  bool WantsOnlyJob();

  struct Answer {
    control::Peer peer;
    std::vector<uint32_t> reserved{};  // see control::Finding
  };
  // Says what to ask, at the moment when the question goes; nothing if there is no need any more.
  // It may be called on another thread that asks, and must not ask itself.
  using Prepare = absl::FunctionRef<std::optional<control::QpPair>()>;
  // The peer has no names if its owner is a stranger, or there is none, or nothing was asked. While
  // one question about an address is out, those that follow wait up to `gathering` for it, and then
  // go together.
  absl::StatusOr<Answer> Ask(control::Question::Of of, const control::Aim& aim, Prepare prepare);
  absl::StatusOr<Answer> Ask(control::Question::Of of, const control::Aim& aim);

  // Returns the peers that have gone, or whose names have changed.
  std::set<Key> Take(const control::SetPeers& update);
  // Neither of these finds an owner once the agent's lease has run out.
  struct AtAddress {
    uint64_t updates = 0;    // that had been taken by then
    bool has_named = false;  // the agent has named some peer there
    std::optional<control::Peer> sole{};
  };
  AtAddress At(const control::Address& address);
  std::string NamesAt(const control::Address& address);
  // The agent's last word on a peer, if that came after so many updates.
  std::optional<std::string> NamesOf(const Key& peer, uint64_t after);

 private:
  struct Known {
    control::Peer peer;
    uint64_t incarnation;
    uint64_t update;
  };

  using Route = std::tuple<control::Question::Of, control::Address, control::Address>;
  struct Batch {
    struct Asker {
      Prepare prepare;
      std::optional<size_t> finding{};  // its index in the answer, if it has asked
    };

    std::vector<Asker> askers{};
    std::optional<absl::StatusOr<control::Message>> answer{};
    CondVar answered{};
  };
  // The questions of one route.
  struct Lane {
    std::shared_ptr<Batch> next{};  // that has yet to be sent
    int batches_out = 0;
    int leaders = 0;  // threads that have a batch to send, or have sent one
    CondVar has_returned{};
  };

  void Lead(const Route& route, Lane& lane, Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<control::Message> Send(const Route& route, Batch& batch);
  void ForEachNamedAt(const control::Address& address,
                      absl::FunctionRef<void(const control::Peer&)> visit) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<control::Message> Exchange(const control::Message& request);
  bool HasLease() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string sandbox_;
  const std::string socket_;
  const std::chrono::milliseconds gathering_;

  Mutex<LockRank::kPeers> mutex_;
  std::set<std::string> entries_ ABSL_GUARDED_BY(mutex_);
  std::vector<control::Address> addresses_ ABSL_GUARDED_BY(mutex_);
  std::vector<control::Address> confirmed_ ABSL_GUARDED_BY(mutex_);
  uint64_t revision_ ABSL_GUARDED_BY(mutex_) = 1;
  uint64_t announced_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<UniqueFd> idle_links_ ABSL_GUARDED_BY(mutex_);
  std::map<Route, Lane> lanes_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, Known> known_ ABSL_GUARDED_BY(mutex_);
  uint64_t updates_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Key> gone_ ABSL_GUARDED_BY(mutex_);      // of those, the oldest first
  uint64_t incarnation_ ABSL_GUARDED_BY(mutex_) = 0;  // of the agent that has sent the last
  int64_t lease_read_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  control::Lease lease_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
