// A broker's side of its node's agent: what it asks, and what it has been told.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "control/messages.h"

namespace rdmashim::broker {

// Thread-safe. Errors name the agent, and are for the program's user.
class AgentLink {
 public:
  using Key = std::pair<control::Address, std::string>;  // and a sandbox there

  explicit AgentLink(std::string sandbox) : sandbox_(std::move(sandbox)) {}

  // These two change the announcement. The entries only ever grow.
  void Want(const std::vector<std::string>& entries);
  void SetAddresses(std::vector<control::Address> addresses);
  control::Announcement Announcement();
  // Does nothing if the agent has taken the latest one.
  absl::Status Announce();
  // Whether an announcement with this address has been taken.
  bool HasConfirmed(const control::Address& address);

  absl::StatusOr<control::Peer> Ask(control::Question question);

  // Returns the peers that have gone, or whose names have changed.
  std::set<Key> Take(const control::SetPeers& update);
  // How many it has taken.
  uint64_t updates();
  // Empty once the agent's lease has run out.
  std::vector<control::Peer> KnownAt(const control::Address& address);
  // The agent's last word on a peer, if that came after so many updates.
  std::optional<std::string> NamesOf(const Key& peer, uint64_t after);

 private:
  struct Known {
    control::Peer peer;
    uint64_t incarnation;
    uint64_t update;
  };

  absl::StatusOr<control::Message> Exchange(const control::Message& request);
  control::Lease ReadLease() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string sandbox_;

  Mutex<LockRank::kPeers> mutex_;
  std::set<std::string> entries_ ABSL_GUARDED_BY(mutex_);
  std::vector<control::Address> addresses_ ABSL_GUARDED_BY(mutex_);
  std::vector<control::Address> confirmed_ ABSL_GUARDED_BY(mutex_);
  uint64_t revision_ ABSL_GUARDED_BY(mutex_) = 1;
  uint64_t announced_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<UniqueFd> idle_links_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, Known> known_ ABSL_GUARDED_BY(mutex_);
  uint64_t updates_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Key> gone_ ABSL_GUARDED_BY(mutex_);  // of those, the oldest first
  UniqueFd lease_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
