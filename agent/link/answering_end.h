// The end of a link that has been dialled, and answers the calls.
#pragma once

#include <array>

#include "agent/link/channel.h"
#include "agent/link/link_limits.h"

namespace rdmashim::agent {

using Handlers = std::array<Links::Handler, static_cast<size_t>(Service::kCount)>;

class AnsweringEnd final : public Channel {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void Opened(AnsweringEnd& end) = 0;
    virtual void Closed(AnsweringEnd& end, const std::string& why) = 0;
  };

  AnsweringEnd(IoLoop& loop, Socket socket, std::string from, Owner& owner,
               const Handlers& handlers, const LinkLimits& limits);

  void Start(Tls& tls);

  [[nodiscard]] const std::string& from() const { return from_; }
  [[nodiscard]] bool has_opened() const { return has_opened_; }

 private:
  void Answer(Service service, uint64_t id, const absl::StatusOr<std::string>& answer);

  void Opened() override;
  void Take(const Frame& frame) override;
  void Heard() override { heard_ = loop_.Now(); }
  void Tick(absl::Time now) override;
  void Closed(const std::string& why) override { owner_.Closed(*this, why); }

  std::string from_;
  Owner& owner_;
  const Handlers& handlers_;
  const LinkLimits& limits_;
  size_t unanswered_ = 0;
  bool has_opened_ = false;
  absl::Time heard_;  // or when it was accepted
};

}  // namespace rdmashim::agent
