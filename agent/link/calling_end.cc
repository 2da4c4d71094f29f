#include "agent/link/calling_end.h"

#include "absl/strings/str_cat.h"
#include "base/unique_fd.h"

namespace rdmashim::agent {

CallingEnd::CallingEnd(IoLoop& loop, Tls& tls, const LinkLimits& limits, LinkCounts& counts,
                       Endpoint endpoint, std::function<void()> forget)
    : Channel(loop),
      tls_(tls),
      limits_(limits),
      counts_(counts),
      endpoint_(std::move(endpoint)),
      forget_(std::move(forget)),
      heard_(loop.Now()) {}

void CallingEnd::Dial() {
  TickBy(heard_ + limits_.opening);
  auto found = std::make_shared<absl::StatusOr<std::vector<SocketAddress>>>();
  const auto resolve = [found, endpoint = endpoint_] { *found = Resolve(endpoint); };
  const auto connect = [found, self = Self()] {
    if (!found->ok()) self->Close(std::string(found->status().message()));
    if (!self->is_closed()) self->Connect(**found);
  };
  asio::error_code is_name;
  asio::ip::make_address(endpoint_.host, is_name);
  if (is_name) return loop_.Offload(resolve, connect);
  resolve();
  loop_.Post(connect);
}

// NOLINTBEGIN(misc-no-recursion): once for each address
void CallingEnd::Connect(std::vector<SocketAddress> addresses) {
  const SocketAddress address = addresses.front();
  addresses.erase(addresses.begin());
  auto then = [self = Self(), address, rest = std::move(addresses)](const asio::error_code& error) {
    if (self->is_closed()) return;
    if (!error) return self->ShakeHands(self->tls_, Tls::Role::kCaller, address);
    if (!rest.empty()) return self->Connect(rest);
    self->Close(error.message() + "; is rdmashim-agent running there?");
  };
  asio::error_code error;
  std::ignore = socket_.close(error);
  UniqueFd fd(socket(address.protocol().family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) return then({errno, asio::system_category()});
  if (socket_.assign(address.protocol(), fd.get(), error)) return then(error);
  fd.release();
  socket_.async_connect(address, std::move(then));
}
// NOLINTEND(misc-no-recursion)

void CallingEnd::Call(Service service, std::string_view request, absl::Duration patience,
                      Done<std::string> done) {
  if (calls_.size() >= limits_.calls || unsent_bytes() + request.size() > limits_.unsent_bytes) {
    ++counts_.failed_calls;
    const absl::Status full = absl::ResourceExhaustedError(
        absl::StrCat("the agent at ", endpoint_.Text(), " is behind with ", calls_.size(),
                     " calls and ", unsent_bytes(), " bytes; try again later"));
    return loop_.Post([done = std::move(done), full] { done(full); });
  }
  const absl::Time now = loop_.Now();
  calls_.emplace(++last_id_, Waiting{std::move(done), now + patience});
  Send({.kind = Frame::Kind::kCall, .service = service, .id = last_id_, .body = request});
  quiet_since_ = std::min(quiet_since_, now);
  TickBy(now + std::min(patience, limits_.quiet));
}

void CallingEnd::Opened() { Heard(); }

void CallingEnd::Take(const Frame& frame) {
  if (frame.kind == Frame::Kind::kPong) return;
  if (frame.kind != Frame::Kind::kAnswer) return Close("it sent something other than an answer");
  auto call = calls_.extract(frame.id);
  if (!call) return;  // its patience has run out
  if (frame.code == absl::StatusCode::kOk) return call.mapped().done(std::string(frame.body));
  call.mapped().done(absl::Status(frame.code, {frame.body.data(), frame.body.size()}));
}

void CallingEnd::Heard() {
  heard_ = loop_.Now();
  pinged_ = absl::InfiniteFuture();
  quiet_since_ = calls_.empty() ? absl::InfiniteFuture() : heard_;
  TickBy(quiet_since_ + limits_.quiet);
}

void CallingEnd::Tick(absl::Time now) {
  if (!is_open()) {
    if (now >= heard_ + limits_.opening)
      return Close("no link was made within " + absl::FormatDuration(limits_.opening));
    TickBy(heard_ + limits_.opening);
  } else if (quiet_since_ == absl::InfiniteFuture()) {
    if (now >= heard_ + limits_.idle) return Close("it was idle");
    TickBy(heard_ + limits_.idle);
  } else {
    // TCP's keepalive would not do, as the kernel answers that for a frozen process.
    if (now >= pinged_ + limits_.pong)
      return Close("it has been silent for " + absl::FormatDuration(limits_.quiet + limits_.pong));
    if (pinged_ == absl::InfiniteFuture() && now >= quiet_since_ + limits_.quiet) {
      pinged_ = now;
      Send({.kind = Frame::Kind::kPing});
    }
    TickBy(pinged_ == absl::InfiniteFuture() ? quiet_since_ + limits_.quiet
                                             : pinged_ + limits_.pong);
  }
  Expire(now);
}

void CallingEnd::Expire(absl::Time now) {
  // Calls that run out close together share one search.
  constexpr absl::Duration kGrain = absl::Milliseconds(20);
  std::vector<uint64_t> late;
  absl::Time next = absl::InfiniteFuture();
  for (const auto& [id, call] : calls_) {
    if (call.deadline <= now) {
      late.push_back(id);
    } else {
      next = std::min(next, call.deadline);
    }
  }
  TickBy(std::max(next, now + kGrain));
  for (const uint64_t id : late) {
    if (auto call = calls_.extract(id))
      Fail(call.mapped().done, absl::StatusCode::kDeadlineExceeded, "it has not answered in time");
  }
  if (calls_.empty()) calls_.rehash(0);
}

void CallingEnd::Closed(const std::string& why) {
  forget_();
  if (!calls_.empty()) ++counts_.failed_links;
  for (const auto& [id, call] : std::exchange(calls_, {}))
    Fail(call.done, absl::StatusCode::kUnavailable, why);
}

void CallingEnd::Fail(const Done<std::string>& done, absl::StatusCode code,
                      const std::string& why) {
  ++counts_.failed_calls;
  done(absl::Status(code, absl::StrCat("the agent at ", endpoint_.Text(), ": ", why)));
}

}  // namespace rdmashim::agent
