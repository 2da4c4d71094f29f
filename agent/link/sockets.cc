#include "agent/link/sockets.h"

#include <netinet/tcp.h>

#include <csignal>

#include "base/status_macros.h"
#include "base/unique_fd.h"

namespace rdmashim::agent {

absl::StatusOr<std::vector<SocketAddress>> Resolve(const Endpoint& endpoint) {
  asio::error_code error;
  const asio::ip::address address = asio::ip::make_address(endpoint.host, error);
  if (!error) return std::vector{SocketAddress(address, endpoint.port)};
  asio::io_context unused;
  std::vector<SocketAddress> addresses;
  for (const auto& entry : asio::ip::tcp::resolver(unused).resolve(endpoint.host, "", {}, error))
    addresses.emplace_back(entry.endpoint().address(), endpoint.port);
  if (!addresses.empty()) return addresses;
  return absl::UnavailableError("cannot find the address of " + endpoint.host +
                                " in /etc/hosts or DNS: " + error.message());
}

std::string AddressText(const SocketAddress& address) {
  if (address.address().is_v4()) return address.address().to_string();
  const asio::ip::address_v6 bare(address.address().to_v6().to_bytes());
  return bare.is_v4_mapped() ? make_address_v4(asio::ip::v4_mapped, bare).to_string()
                             : bare.to_string();
}

absl::StatusOr<std::shared_ptr<Acceptor>> Acceptor::Listen(IoLoop& loop, const Endpoint& endpoint,
                                                           Taker take) {
  // OpenSSL writes without MSG_NOSIGNAL. Children do not inherit a handler, as they would SIG_IGN.
  std::ignore = signal(SIGPIPE, [](int /*signal*/) {});
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(endpoint));
  const SocketAddress& address = addresses.front();
  UniqueFd fd(socket(address.protocol().family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  // A connection then comes with its first bytes, and so an honest one never waits as a stranger.
  const int seconds = 5;
  if (!fd || setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      setsockopt(fd.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds) != 0 ||
      bind(fd.get(), address.data(), address.size()) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return absl::UnavailableError("cannot listen on " + endpoint.Text() + ": " + strerror(errno) +
                                  "; give an address of this node, and a free port");
  }
  auto acceptor = std::make_shared<Acceptor>(loop, std::move(take));
  acceptor->socket_.assign(address.protocol(), fd.release());
  acceptor->Await();
  return acceptor;
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the loop
void Acceptor::Await() {
  socket_.async_wait(Socket::wait_read, [weak = weak_from_this()](const asio::error_code&) {
    if (const auto self = weak.lock()) self->Accept();
  });
}

// One for each turn of the loop, so that a flood delays no open link.
void Acceptor::Accept() {
  SocketAddress from;
  socklen_t size = from.capacity();
  UniqueFd fd(accept4(socket_.native_handle(), from.data(), &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!fd && errno != EAGAIN && errno != ECONNABORTED) {
    // With no fd to spare, it would spin.
    return loop_.After(absl::Milliseconds(100), [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->Await();
    });
  }
  Await();
  Socket socket(loop_.context());
  asio::error_code error;
  if (!fd || socket.assign(from.protocol(), fd.get(), error)) return;
  fd.release();
  take_(std::move(socket), AddressText(from));
}
// NOLINTEND(misc-no-recursion)

}  // namespace rdmashim::agent
