#include "agent/link/answering_end.h"

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {

AnsweringEnd::AnsweringEnd(IoLoop& loop, Socket socket, std::string from, Owner& owner,
                           const Handlers& handlers, const LinkLimits& limits)
    : Channel(loop, std::move(socket)),
      from_(std::move(from)),
      owner_(owner),
      handlers_(handlers),
      limits_(limits),
      heard_(loop.Now()) {}

void AnsweringEnd::Start(Tls& tls) {
  asio::error_code error;
  const SocketAddress own = socket_.local_endpoint(error);
  if (error) return Close(error.message());
  ShakeHands(tls, Tls::Role::kListener, own);
  TickBy(heard_ + limits_.opening);
}

void AnsweringEnd::Opened() {
  has_opened_ = true;
  owner_.Opened(*this);
}

void AnsweringEnd::Take(const Frame& frame) {
  // Past the limit there is room for errors and pongs, and even those have an end.
  constexpr size_t kSpareBytes = 4 << 20;
  if (unsent_bytes() > limits_.unsent_bytes + kSpareBytes) return Close("it reads no answers");
  if (frame.kind == Frame::Kind::kPing) return Send({.kind = Frame::Kind::kPong});
  if (frame.kind != Frame::Kind::kCall) return Close("it sent something other than a call");
  const Links::Handler& handler = handlers_[static_cast<size_t>(frame.service)];
  const auto answer = [weak = weak_from_this(), service = frame.service,
                       id = frame.id](const absl::StatusOr<std::string>& result) {
    if (const auto self = weak.lock(); self && self->is_open())
      static_cast<AnsweringEnd&>(*self).Answer(service, id, result);
  };
  if (++unanswered_ > limits_.calls) {
    return answer(absl::ResourceExhaustedError(absl::StrCat(
        "the other agent has yet to answer ", limits_.calls, " calls; try again later")));
  }
  if (!handler) return answer(absl::UnimplementedError("the other agent does not serve this"));
  handler(frame.body, answer);
}

void AnsweringEnd::Answer(Service service, uint64_t id, const absl::StatusOr<std::string>& answer) {
  constexpr size_t kLongestError = 64 << 10;
  --unanswered_;
  absl::Status status = answer.status();
  if (answer.ok() && answer->size() > MostBodyBytes(service)) {
    status = absl::OutOfRangeError(absl::StrCat("the answer has ", answer->size(),
                                                " bytes, and the most is ", MostBodyBytes(service),
                                                "; ask for less"));
  } else if (answer.ok() && unsent_bytes() + answer->size() > limits_.unsent_bytes) {
    status = absl::ResourceExhaustedError("too many answers are on their way; try again later");
  }
  const absl::string_view body = status.ok() ? *answer : status.message().substr(0, kLongestError);
  Send({Frame::Kind::kAnswer, service, status.code(), id, {body.data(), body.size()}});
}

void AnsweringEnd::Tick(absl::Time now) {
  if (!is_open()) return Close("its handshake took over " + absl::FormatDuration(limits_.opening));
  // It is for the caller to close an idle link, or a call could cross the close. And a caller that
  // waits for an answer sends pings.
  const absl::Time end = heard_ + 2 * limits_.idle;
  if (now >= end) return Close("it was idle");
  TickBy(end);
}

}  // namespace rdmashim::agent
