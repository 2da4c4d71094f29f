// The end of a link that has dialled, and makes the calls.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "agent/link/channel.h"
#include "agent/link/link_limits.h"

namespace rdmashim::agent {

class CallingEnd final : public Channel {
 public:
  // `forget` comes when it closes, before its calls fail, so that they can be made again.
  CallingEnd(IoLoop& loop, Tls& tls, const LinkLimits& limits, LinkCounts& counts,
             Endpoint endpoint, std::function<void()> forget);

  void Dial();
  void Call(Service service, std::string_view request, absl::Duration patience,
            Done<std::string> done);

 private:
  struct Waiting {
    Done<std::string> done;
    absl::Time deadline;
  };

  void Connect(std::vector<SocketAddress> addresses);
  void Fail(const Done<std::string>& done, absl::StatusCode code, const std::string& why);
  void Expire(absl::Time now);

  void Opened() override;
  void Take(const Frame& frame) override;
  void Heard() override;
  void Tick(absl::Time now) override;
  void Closed(const std::string& why) override;

  std::shared_ptr<CallingEnd> Self() {
    return std::static_pointer_cast<CallingEnd>(shared_from_this());
  }

  Tls& tls_;
  const LinkLimits& limits_;
  LinkCounts& counts_;
  Endpoint endpoint_;
  std::function<void()> forget_;

  absl::flat_hash_map<uint64_t, Waiting> calls_;
  uint64_t last_id_ = 0;
  absl::Time heard_;  // or when it was dialled
  // Since when something has been due from the other end, with nothing coming.
  absl::Time quiet_since_ = absl::InfiniteFuture();
  absl::Time pinged_ = absl::InfiniteFuture();
};

}  // namespace rdmashim::agent
