// One message, and at most one fd, over a Unix socket. Allocates nothing, and is no cancellation
// point.
#pragma once

#include <cstddef>

#include "sandbox/unique_fd.h"

namespace rdmashim::sandbox {

// `fd` may be -1. Returns whether all was sent.
bool SendWithFd(int socket, const void* data, size_t size, int fd);

// Returns whether a message of exactly this size came.
bool ReceiveWithFd(int socket, void* data, size_t size, UniqueFd& fd, int flags = 0);

}  // namespace rdmashim::sandbox
