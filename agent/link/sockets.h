// Finding addresses, and listening on one.
#pragma once

#include <asio/ip/tcp.hpp>
#include <asio/steady_timer.hpp>
#include <memory>
#include <vector>

#include "agent/link/endpoint.h"
#include "agent/link/io_loop.h"

namespace rdmashim::agent {

using Socket = asio::ip::tcp::socket;
using SocketAddress = asio::ip::tcp::endpoint;

// Blocks, unless the host is written as an address. Gives at least one.
absl::StatusOr<std::vector<SocketAddress>> Resolve(const Endpoint& endpoint);

// The same at both ends: without a scope, and for IPv4 without a prefix.
std::string AddressText(const SocketAddress& address);

class Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  using Taker = std::function<void(Socket socket, const std::string& from)>;

  // On the host's first address. `take` gets non-blocking sockets, until the last owner lets go.
  static absl::StatusOr<std::shared_ptr<Acceptor>> Listen(IoLoop& loop, const Endpoint& endpoint,
                                                          Taker take);

  Acceptor(IoLoop& loop, Taker take)
      : loop_(loop), socket_(loop.context()), take_(std::move(take)) {}

  [[nodiscard]] uint16_t port() const { return socket_.local_endpoint().port(); }

 private:
  void Await();
  void Accept();

  IoLoop& loop_;
  asio::ip::tcp::acceptor socket_;
  Taker take_;
};

}  // namespace rdmashim::agent
