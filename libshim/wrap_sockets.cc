// Makes the Unix socket that replaces a NETLINK_RDMA socket look like one. The real call is made
// first, and only its address or its failure is looked at. Sending needs no wrapper: the socket is
// connected, and ignores the address.
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "libshim/channel.h"
#include "libshim/next.h"
#include "libshim/result.h"
#include "protocol/netlink_socket.h"

namespace rdmashim::shim {
namespace {

using protocol::NetlinkName;

// `room` is the size of the buffer, and `size` that of the address. Returns whether it was ours.
bool Translate(void* address, socklen_t room, socklen_t size) {
  NetlinkName name;
  if (address == nullptr || size != sizeof name || room < sizeof name) [[likely]] {
    return false;
  }
  std::memcpy(&name, address, sizeof name);
  if (name != NetlinkName{.end = name.end, .port = name.port}) return false;
  const sockaddr_nl netlink = {AF_NETLINK, 0, name.end == NetlinkName::End::kBroker ? 0 : name.port,
                               0};
  std::memcpy(address, &netlink, sizeof netlink);
  return true;
}

// What sets up a netlink socket has nothing to do on ours.
int SucceedIfOurs(int result, int socket, int error) {
  if (result == 0) return 0;
  const int failure = errno;
  NetlinkName name;
  socklen_t size = sizeof name;
  const bool ours = failure == error && Syscall(SYS_getsockname, socket, &name, &size) == 0 &&
                    Translate(&name, sizeof name, size);
  errno = failure;
  return ours ? 0 : result;
}

template <typename Call>
auto WithAddress(void* address, const socklen_t* size, Call call) {
  if (address == nullptr || size == nullptr) return call();
  const socklen_t room = *size;
  const auto result = call();
  if (result >= 0) Translate(address, room, *size);
  return result;
}

}  // namespace

RDMASHIM_WRAP(int, socket, (int domain, int type, int protocol)) {
  if (domain != AF_NETLINK || protocol != NETLINK_RDMA) [[likely]] {
    return real_socket(domain, type, protocol);
  }
  const auto attempt = [&] {
    return Syscall(SYS_socket, domain, type, protocol,
                   protocol::Selector{.op = protocol::Op::kNetlink}.Pack());
  };

  return static_cast<int>(ToLibc([&] { return Uninterrupted(attempt); }));
}

RDMASHIM_WRAP(int, bind, (int socket, const void* address, socklen_t size)) {
  return SucceedIfOurs(real_bind(socket, address, size), socket, EINVAL);
}

RDMASHIM_WRAP(int, connect, (int socket, const void* address, socklen_t size)) {
  return SucceedIfOurs(real_connect(socket, address, size), socket, EINVAL);
}

RDMASHIM_WRAP(int, setsockopt,
              (int socket, int level, int key, const void* value, socklen_t size)) {
  const int result = real_setsockopt(socket, level, key, value, size);
  return level == SOL_NETLINK ? SucceedIfOurs(result, socket, EOPNOTSUPP) : result;
}

RDMASHIM_WRAP(int, getsockname, (int socket, void* address, socklen_t* size)) {
  return WithAddress(address, size, [&] { return real_getsockname(socket, address, size); });
}

RDMASHIM_WRAP(ssize_t, recvfrom,
              (int socket, void* data, size_t room, int flags, void* address, socklen_t* size)) {
  return WithAddress(address, size,
                     [&] { return real_recvfrom(socket, data, room, flags, address, size); });
}

RDMASHIM_WRAP(ssize_t, __recvfrom_chk,
              (int socket, void* data, size_t room, size_t real_room, int flags, void* address,
               socklen_t* size)) {
  return WithAddress(address, size, [&] {
    return real___recvfrom_chk(socket, data, room, real_room, flags, address, size);
  });
}

RDMASHIM_WRAP(ssize_t, recvmsg, (int socket, msghdr* message, int flags)) {
  if (message == nullptr) return real_recvmsg(socket, message, flags);
  return WithAddress(message->msg_name, &message->msg_namelen,
                     [&] { return real_recvmsg(socket, message, flags); });
}

}  // namespace rdmashim::shim
