// Frames over TLS over a socket: what both ends of a link have. OpenSSL uses the socket directly,
// as Asio's own TLS stream keeps 70 KiB of buffers for each.
#pragma once

#include <memory>

#include "agent/link/frame.h"
#include "agent/link/sockets.h"
#include "agent/link/tls.h"

namespace rdmashim::agent {

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  explicit Channel(IoLoop& loop) : loop_(loop), socket_(loop.context()), timer_(loop.context()) {}
  Channel(IoLoop& loop, Socket socket)
      : loop_(loop), socket_(std::move(socket)), timer_(loop.context()) {}
  virtual ~Channel() = default;

  // Calls Closed, unless it has been closed before.
  void Close(const std::string& why);
  // The same without any callback, now or later.
  void Abandon();

  [[nodiscard]] bool is_open() const { return state_ == State::kOpen; }
  [[nodiscard]] bool is_closed() const { return state_ == State::kClosed; }
  // Null until the handshake begins.
  [[nodiscard]] const TlsSession* session() const { return session_.get(); }

 protected:
  // The socket must be connected and non-blocking.
  void ShakeHands(Tls& tls, Tls::Role role, const SocketAddress& listener);
  // All that is sent in one turn of the loop, or before the handshake ends, goes out together.
  void Send(const Frame& frame);
  // Has Tick called no later than that. It costs nothing if an earlier one is due.
  void TickBy(absl::Time time);

  [[nodiscard]] size_t unsent_bytes() const { return unsent_.size() - sent_; }

  virtual void Opened() = 0;
  virtual void Take(const Frame& frame) = 0;
  // The other end has sent bytes, or has made room for some.
  virtual void Heard() = 0;
  virtual void Tick(absl::Time now) = 0;
  virtual void Closed(const std::string& why) = 0;

  IoLoop& loop_;
  Socket socket_;

 private:
  enum class State : uint8_t { kOpening, kOpen, kClosed };

  void ContinueHandshake();
  void Read();
  void Write();
  void ResumeWriting();
  void When(Socket::wait_type ready, void (Channel::*step)());
  void CloseForError(int error);

  State state_ = State::kOpening;
  std::unique_ptr<TlsSession> session_;
  FrameReader reader_;
  std::string unsent_;
  size_t sent_ = 0;  // of those
  bool will_write_ = false;
  asio::steady_timer timer_;
  absl::Time next_tick_ = absl::InfiniteFuture();
};

}  // namespace rdmashim::agent
