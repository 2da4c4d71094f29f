#include "agent/https/listen.h"

#include <httplib.h>

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {

absl::Status ListenEverywhere(httplib::Server& server, int port) {
  int listener = -1;
  // The library would otherwise share a port that another of the node's programs has.
  server.set_socket_options([&](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    listener = socket;
  });
  // The first takes IPv4 too, and fails on a kernel without IPv6.
  const bool is_bound = server.bind_to_port("::", port) || server.bind_to_port("0.0.0.0", port);
  // With the library's backlog of 5, a burst of pods would wait for TCP's retransmissions.
  if (is_bound && listen(listener, SOMAXCONN) == 0) server.listen_after_bind();
  return absl::UnavailableError(absl::StrCat("cannot listen on port ", port));
}

}  // namespace rdmashim::agent
