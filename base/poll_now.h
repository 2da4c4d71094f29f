#pragma once

#include <poll.h>

namespace rdmashim {

// Which of `events` the fd has at present, and any POLLERR or POLLHUP.
inline int PollNow(int fd, short events) {
  pollfd state{.fd = fd, .events = events, .revents = 0};
  return poll(&state, 1, 0) == 1 ? state.revents : 0;
}

}  // namespace rdmashim
