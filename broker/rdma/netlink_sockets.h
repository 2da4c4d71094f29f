#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "base/poll_now.h"

namespace rdmashim::broker {

// Bounds the broker's ends of a sandbox's netlink sockets. Each has a thread, so that a client
// which does not read its answers stalls only itself.
class NetlinkSockets {
 public:
  // False if there is no room. `socket` must stay open until it is removed.
  bool Add(int socket) {
    std::unique_lock lock(mutex_);
    const auto has_room = [this] { return sockets_.size() < kMost; };
    // A socket that the program has closed counts until its thread notices. Without this wait, a
    // close and then an open could fail at the limit.
    const auto closed = [](int other) { return PollNow(other, POLLHUP) != 0; };
    removed_.wait_for(lock, kTimeout,
                      [&] { return has_room() || std::ranges::none_of(sockets_, closed); });
    return has_room() && sockets_.insert(socket).second;
  }

  void Remove(int socket) {
    const std::lock_guard lock(mutex_);
    sockets_.erase(socket);
    removed_.notify_all();
  }

 private:
  static constexpr size_t kMost = 256;
  static constexpr std::chrono::seconds kTimeout{2};

  std::mutex mutex_;
  std::condition_variable removed_;
  absl::flat_hash_set<int> sockets_;
};

}  // namespace rdmashim::broker
