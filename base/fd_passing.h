// One message, and at most one fd, over a Unix socket. Allocates nothing, and is no cancellation
// point.
#pragma once

#include <cstddef>

#include "base/unique_fd.h"

#include <sys/socket.h>

namespace rdmashim {

// `fd` may be -1. Returns whether all was sent.
bool SendWithFd(int socket, const void* data, size_t size, int fd);

// Returns whether a message of exactly this size came.
bool ReceiveWithFd(int socket, void* data, size_t size, UniqueFd& fd, int flags = 0);

// On failure, the uid matches no user.
inline ucred PeerOf(int socket) {
  ucred peer = {0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t size = sizeof peer;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

}  // namespace rdmashim
