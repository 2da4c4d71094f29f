#include "agent/link/channel.h"

#include <netinet/tcp.h>
#include <openssl/err.h>

#include <asio/post.hpp>

namespace rdmashim::agent {
namespace {

// With these the kernel notices within 10 s that the other machine has gone, even on an idle link.
void SetLinkOptions(int socket) {
  struct Option {
    int level, name, value;
  };
  for (const auto& [level, name, value] : {Option{IPPROTO_TCP, TCP_NODELAY, 1},
                                           {IPPROTO_TCP, TCP_KEEPIDLE, 6},
                                           {IPPROTO_TCP, TCP_KEEPINTVL, 1},
                                           {IPPROTO_TCP, TCP_USER_TIMEOUT, 10'000},
                                           {SOL_SOCKET, SO_KEEPALIVE, 1}})
    setsockopt(socket, level, name, &value, sizeof value);
}

}  // namespace

void Channel::Close(const std::string& why) {
  if (is_closed()) return;
  const auto self = shared_from_this();
  Abandon();
  Closed(why);
}

void Channel::Abandon() {
  state_ = State::kClosed;
  asio::error_code ignored;
  std::ignore = socket_.close(ignored);
  timer_.cancel();
}

void Channel::ShakeHands(Tls& tls, Tls::Role role, const SocketAddress& listener) {
  SetLinkOptions(socket_.native_handle());
  session_ = tls.NewSession(role, socket_.native_handle(), AddressText(listener));
  if (!session_) return Close("there is no memory for TLS");
  ContinueHandshake();
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the loop
void Channel::When(Socket::wait_type ready, void (Channel::*step)()) {
  socket_.async_wait(ready, [self = shared_from_this(), step](const asio::error_code& error) {
    if (error) self->Close(error.message());
    if (!self->is_closed()) (*self.*step)();
  });
}

void Channel::ContinueHandshake() {
  ERR_clear_error();
  SSL* const ssl = session_->ssl.get();
  const int error = SSL_get_error(ssl, SSL_do_handshake(ssl));
  if (error == SSL_ERROR_WANT_READ) return When(Socket::wait_read, &Channel::ContinueHandshake);
  if (error == SSL_ERROR_WANT_WRITE) return When(Socket::wait_write, &Channel::ContinueHandshake);
  if (error != SSL_ERROR_NONE) return CloseForError(error);
  if (!session_->HasSeenKey()) return Close("it does not have the site's key");
  state_ = State::kOpen;
  Opened();
  Write();
  if (is_open()) Read();
}

void Channel::Read() {
  SSL* const ssl = session_->ssl.get();
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> bytes;
  const int size = SSL_read(ssl, bytes.data(), bytes.size());
  if (size <= 0) {
    const int error = SSL_get_error(ssl, size);
    if (error != SSL_ERROR_WANT_READ) return CloseForError(error);
    return When(Socket::wait_read, &Channel::Read);
  }
  // The answers that are ready at once need no turn of their own.
  const bool would_write = std::exchange(will_write_, true);
  const absl::Status status =
      reader_.Feed({bytes.data(), static_cast<size_t>(size)}, [&](const Frame& frame) {
        if (is_open()) Take(frame);
      });
  if (!status.ok()) Close(std::string(status.message()));
  if (!would_write) Write();
  if (!is_open()) return;
  Heard();
  // One record for each turn, so that no link keeps the others waiting.
  if (SSL_has_pending(ssl) == 0) return When(Socket::wait_read, &Channel::Read);
  asio::post(loop_.context(), [self = shared_from_this()] {
    if (self->is_open()) self->Read();
  });
}

void Channel::Write() {
  constexpr size_t kKeptBytes = 512;
  will_write_ = false;
  if (!is_open()) return;
  SSL* const ssl = session_->ssl.get();
  while (unsent_bytes() > 0) {
    size_t size = 0;
    if (SSL_write_ex(ssl, &unsent_[sent_], unsent_bytes(), &size) == 1) {
      sent_ += size;
      continue;
    }
    const int error = SSL_get_error(ssl, 0);
    if (error != SSL_ERROR_WANT_WRITE) return CloseForError(error);
    if (sent_ > unsent_bytes()) unsent_.erase(0, std::exchange(sent_, 0));
    will_write_ = true;
    return When(Socket::wait_write, &Channel::ResumeWriting);
  }
  sent_ = 0;
  unsent_.clear();
  if (unsent_.capacity() > kKeptBytes) unsent_.shrink_to_fit();
}

void Channel::ResumeWriting() {
  Heard();
  Write();
}

void Channel::Send(const Frame& frame) {
  if (is_closed()) return;
  frame.AppendTo(unsent_);
  if (!is_open() || std::exchange(will_write_, true)) return;
  asio::post(loop_.context(), [self = shared_from_this()] { self->Write(); });
}

void Channel::TickBy(absl::Time time) {
  if (time >= next_tick_ || is_closed()) return;
  next_tick_ = time;
  timer_.expires_after(absl::ToChronoNanoseconds(time - loop_.Now()));
  timer_.async_wait([self = shared_from_this()](const asio::error_code& cancelled) {
    if (cancelled || self->is_closed()) return;
    self->next_tick_ = absl::InfiniteFuture();
    self->Tick(self->loop_.Now());
  });
}
// NOLINTEND(misc-no-recursion)

void Channel::CloseForError(int error) {
  std::string why = "it closed the connection";
  if (error == SSL_ERROR_SYSCALL && errno != 0) why = strerror(errno);
  if (const char* reason = ERR_reason_error_string(ERR_peek_error());
      error == SSL_ERROR_SSL && reason != nullptr) {
    why = is_open() ? reason
                    : std::string("the handshake failed (") + reason +
                          "); each end must be an agent with the site's key";
  }
  ERR_clear_error();
  Close(session_->refusal != nullptr ? session_->refusal : why);
}

}  // namespace rdmashim::agent
