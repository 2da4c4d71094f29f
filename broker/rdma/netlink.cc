#include "broker/rdma/netlink.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/credentials.h"
#include "base/poll_now.h"
#include "base/threads.h"
#include "protocol/netlink_socket.h"

namespace rdmashim::broker {
namespace {

using protocol::NetlinkName;

// The broker makes every rdma_cm id, so the kernel names its threads as their owners.
bool OwnsThread(Sessions& sessions, pid_t thread) {
  return HasThread(getpid(), thread) ||
         std::ranges::any_of(sessions.All(), [&](const auto& session) {
           return HasThread(session->process(), thread);
         });
}

void ServeNetlink(const sysfs::NetlinkView& view, int socket, uint32_t port) {
  std::string datagram(8192, '\0');
  while (true) {
    const ssize_t size = recv(socket, datagram.data(), datagram.size(), 0);
    if (size < 0 || (size == 0 && PollNow(socket, POLLRDHUP) != 0)) return;
    // Answer each request before the next, as a datagram can hold hundreds of requests for a dump.
    for (const host::Message& request :
         host::Message::Parse({datagram.data(), static_cast<size_t>(size)})) {
      for (const std::string& reply : view.Serve(request, port)) {
        if (send(socket, reply.data(), reply.size(), MSG_NOSIGNAL) < 0) return;
      }
    }
  }
}

bool Bind(const UniqueFd& socket, NetlinkName::End end, uint32_t port) {
  const NetlinkName name = {.end = end, .port = port};
  return bind(socket.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0;
}

// Returns the port id, or minus an errno. Only the shim has a use for the names.
Result MakePair(bool named, UniqueFd& ours, UniqueFd& theirs) {
  // The names are shared with every other sandbox of this network namespace.
  constexpr int kAttempts = 8;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::array<int, 2> pair{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data()) != 0) return -errno;
    ours = UniqueFd(pair[0]);
    theirs = UniqueFd(pair[1]);
    uint32_t port = 0;
    if (getrandom(&port, sizeof port, 0) == sizeof port && port != 0 &&
        (!named || (Bind(ours, NetlinkName::End::kBroker, port) &&
                    Bind(theirs, NetlinkName::End::kProgram, port)))) {
      return port;
    }
  }
  return -ENOBUFS;
}

}  // namespace

sysfs::NetlinkView NetlinkService::ViewFor(const Call& call) const {
  const auto shows_device = [this](const std::string& name) {
    return config_.grant.rdma.ShowsName(name);
  };
  const auto shows_cm = [this] {
    // rdma_cm's module may not be loaded yet, and this request is what loads it.
    const std::optional<dev_t> number = host::CmNodeNumber();
    return number ? config_.LookUpNode(*number) == 0 : !config_.grant.rdma.HidesAll();
  };
  const auto refused = [this, &call](const std::string& command, int error) {
    recorder_.Refuse(
        call,
        {error, "a sandbox may only read about its devices over RDMA netlink; run this outside it"},
        {"netlink", {{"command", command}}});
  };
  return {.shows_device = shows_device,
          .shows_cm = shows_cm,
          .owns_thread = [this](pid_t thread) { return OwnsThread(sessions_, thread); },
          .refused = refused};
}

void NetlinkService::Open(const Call& call, int type, bool from_shim) {
  const int kind = type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (kind != SOCK_RAW && kind != SOCK_DGRAM) return call.Reply(-ESOCKTNOSUPPORT);

  const auto ours = std::make_shared<UniqueFd>();
  UniqueFd theirs;
  const Result port = MakePair(from_shim, *ours, theirs);
  if (port < 0) return call.Reply(port);
  if ((type & SOCK_NONBLOCK) != 0) fcntl(theirs.get(), F_SETFL, O_NONBLOCK);

  const auto serve = [this, call, ours, port] {
    const absl::Cleanup leave = [&] {
      bare_.Forget(static_cast<uint32_t>(port));
      sockets_.Remove(ours->get());
    };
    ServeNetlink(ViewFor(call), ours->get(), static_cast<uint32_t>(port));
  };
  if (!sockets_.Add(ours->get()) || !StartDetached(serve)) {
    sockets_.Remove(ours->get());
    return call.Reply(-ENOBUFS);
  }
  const bool close_on_exec = (type & SOCK_CLOEXEC) != 0;
  if (!from_shim) return bare_.Give(call, theirs.get(), static_cast<uint32_t>(port), close_on_exec);
  call.listener->ReplyWithFd(call.notification.id, theirs.get(), close_on_exec);
}

}  // namespace rdmashim::broker
