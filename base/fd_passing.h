// One message, with its fds, over a Unix socket. Allocates nothing, and is no cancellation point.
#pragma once

#include <cstddef>

#include "base/unique_fd.h"

#include <sys/socket.h>

namespace rdmashim {

// `fd` may be -1, and then neither fd is sent. Returns whether all was sent.
bool SendWithFd(int socket, const void* data, size_t size, int fd, int second_fd = -1);

// Returns the message's size; 0 if none came, or it did not fit. With a null `fd`, none is taken.
size_t ReceiveUpTo(int socket, void* data, size_t room, UniqueFd* fd, int flags = 0);

// Returns whether a message of exactly this size came.
inline bool ReceiveWithFd(int socket, void* data, size_t size, UniqueFd& fd, int flags = 0) {
  return ReceiveUpTo(socket, data, size, &fd, flags) == size;
}

// On failure, the uid matches no user.
inline ucred PeerOf(int socket) {
  ucred peer = {0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t size = sizeof peer;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

}  // namespace rdmashim
