#include "base/unix_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstddef>

namespace rdmashim {

UniqueFd UnixSocket(int type, std::string_view name, SocketEnd end) {
  UniqueFd link(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  sockaddr_un address = {AF_UNIX, {}};
  const size_t length = name.copy(address.sun_path, sizeof address.sun_path - 1);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length);
  if (end == SocketEnd::kConnected) {
    return connect(link.get(), generic, size) == 0 ? std::move(link) : UniqueFd();
  }
  // The file that bind makes takes the socket's mode.
  const bool listens = fchmod(link.get(), 0600) == 0 && bind(link.get(), generic, size) == 0 &&
                       listen(link.get(), SOMAXCONN) == 0;
  return listens ? std::move(link) : UniqueFd();
}

}  // namespace rdmashim
