#include "broker/session/passed_fds.h"

#include <sys/socket.h>

#include <array>

#include "base/fd_passing.h"

namespace rdmashim::broker {

Result OpenFdSocket(const Call& call) {
  std::array<int, 2> pair{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data()) != 0) return -errno;
  call.session->slot(call.slot).fd_socket = UniqueFd(pair[0]);
  const UniqueFd theirs(pair[1]);
  return call.listener->AddFd(call.notification.id, theirs.get(), true);
}

UniqueFd TakeFdSocket(const Call& call) {
  return std::move(call.session->slot(call.slot).fd_socket);
}

UniqueFd ReceivePassedFd(const UniqueFd& socket) {
  char byte = 0;
  UniqueFd fd;
  return ReceiveWithFd(socket.get(), &byte, 1, fd, MSG_DONTWAIT) ? std::move(fd) : UniqueFd();
}

}  // namespace rdmashim::broker
