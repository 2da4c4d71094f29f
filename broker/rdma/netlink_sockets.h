#pragma once

#include <algorithm>
#include <chrono>

#include "absl/container/flat_hash_set.h"
#include "base/mutex.h"
#include "base/poll_now.h"

namespace rdmashim::broker {

// Bounds the broker's ends of a sandbox's netlink sockets. Each has a thread, so that a client
// which does not read its answers stalls only itself.
class NetlinkSockets {
 public:
  // Returns false if there is no room. `socket` must stay open until it is removed.
  bool Add(int socket) {
    const MutexLock lock(mutex_);
    const auto has_room = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return sockets_.size() < kMost;
    };
    // A socket that the program has closed counts until its thread notices. Without this wait, a
    // close and then an open could fail at the limit.
    const auto closed = [](int other) { return PollNow(other, POLLHUP) != 0; };
    removed_.WaitFor(mutex_, kTimeout, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return has_room() || std::ranges::none_of(sockets_, closed);
    });
    return has_room() && sockets_.insert(socket).second;
  }

  void Remove(int socket) {
    const MutexLock lock(mutex_);
    sockets_.erase(socket);
    removed_.NotifyAll();
  }

 private:
  static constexpr size_t kMost = 256;
  static constexpr std::chrono::seconds kTimeout{2};

  Mutex<LockRank::kNetlinkSockets> mutex_;
  CondVar removed_;
  absl::flat_hash_set<int> sockets_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
