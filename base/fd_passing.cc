#include "base/fd_passing.h"

#include <array>
#include <cstring>

namespace rdmashim {
namespace {

struct Message {
  Message(void* data, size_t size) : vector{data, size} {
    header.msg_iov = &vector;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    // The padding of CMSG_SPACE would let a second fd in.
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec vector;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool SendWithFd(int socket, const void* data, size_t size, int fd, int second_fd) {
  const std::array fds = {fd, second_fd};
  Message message(const_cast<void*>(data), size);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(second_fd < 0 ? sizeof fd : sizeof fds);
  std::memcpy(CMSG_DATA(rights), fds.data(), sizeof fds);
  message.header.msg_controllen = fd < 0 ? 0 : rights->cmsg_len;
  return TEMP_FAILURE_RETRY(syscall(SYS_sendmsg, socket, &message.header, MSG_NOSIGNAL)) ==
         static_cast<long>(size);
}

size_t ReceiveUpTo(int socket, void* data, size_t room, UniqueFd* fd, int flags) {
  Message message(data, room);
  if (fd == nullptr) message.header.msg_controllen = 0;
  const long received =
      TEMP_FAILURE_RETRY(syscall(SYS_recvmsg, socket, &message.header, flags | MSG_CMSG_CLOEXEC));
  if (received < 0) return 0;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (fd != nullptr && rights != nullptr && rights->cmsg_level == SOL_SOCKET &&
      rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    *fd = UniqueFd(number);
  }
  return (message.header.msg_flags & MSG_TRUNC) == 0 ? static_cast<size_t>(received) : 0;
}

}  // namespace rdmashim
