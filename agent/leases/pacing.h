// What callbacks and retries on the loop have in common.
#pragma once

#include <memory>
#include <random>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace rdmashim::agent {

// A member of whatever may end before its callbacks have run.
class Lifetime {
 public:
  Lifetime() = default;
  Lifetime(const Lifetime&) = delete;
  Lifetime& operator=(const Lifetime&) = delete;
  ~Lifetime() = default;

  // The result does nothing once this has ended or been renewed.
  template <typename Callback>
  [[nodiscard]] auto Guard(Callback callback) const {
    return [alive = std::weak_ptr(token_), callback = std::move(callback)](auto&&... arguments) {
      if (!alive.expired()) callback(std::forward<decltype(arguments)>(arguments)...);
    };
  }
  void Renew() { token_ = std::make_shared<bool>(); }

 private:
  std::shared_ptr<bool> token_ = std::make_shared<bool>();
};

// From 0 to `count` - 1.
inline size_t AnyBelow(size_t count) {
  thread_local std::minstd_rand random(std::random_device{}());
  return std::uniform_int_distribution<size_t>(0, count - 1)(random);
}

// From half of `most` to all of it, as the nodes of a cluster must not all call at once.
inline absl::Duration UpTo(absl::Duration most) {
  return most * static_cast<int64_t>(500 + AnyBelow(501)) / 1000;
}

// A server that is down loses nothing by being called often, but one that refuses may be too busy.
inline absl::Duration BackOff(int earlier_failures, const absl::Status& status) {
  return UpTo(std::min(absl::Milliseconds(800 << std::min(earlier_failures, 6)),
                       absl::Seconds(absl::IsUnavailable(status) ? 8 : 30)));
}

}  // namespace rdmashim::agent
