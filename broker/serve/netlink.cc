#include "broker/serve/netlink.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/credentials.h"
#include "base/poll_now.h"
#include "base/threads.h"
#include "broker/serve/nodes.h"
#include "broker/stages/vetting.h"
#include "protocol/netlink_socket.h"
#include "sysfs_overlay/netlink_view.h"

namespace rdmashim::broker {
namespace {

using protocol::NetlinkName;

// The broker makes every rdma_cm id, so those bear its name.
bool OwnsThread(Sandbox& sandbox, pid_t thread) {
  return HasThread(getpid(), thread) ||
         std::ranges::any_of(sandbox.sessions.All(), [&](const auto& session) {
           return HasThread(session->process(), thread);
         });
}

sysfs::NetlinkView ViewFor(const Call& call) {
  const Config& config = call.sandbox.config;
  return {.shows_device =
              [&config](const std::string& name) {
                return !config.hides_devices() || config.grant.rdma.GrantsName(name);
              },
          .shows_cm =
              [&config] {
                // Asking for it loads its module.
                const std::optional<dev_t> number = host::CmNodeNumber();
                return number ? config.LookUpNode(*number) == 0 : !config.grant.rdma.empty();
              },
          .owns_thread = [&call](pid_t thread) { return OwnsThread(call.sandbox, thread); },
          .refused =
              [&call](const std::string& command, int error) {
                Vetting vetting(call, "netlink", {{"command", command}});
                vetting.Reject(error,
                               "a sandbox may only read about its devices over RDMA netlink; run "
                               "this outside it");
                vetting.Finish();
              }};
}

void ServeNetlink(const Call& call, int socket, uint32_t port) {
  const sysfs::NetlinkView view = ViewFor(call);
  std::string datagram(8192, '\0');
  while (true) {
    const ssize_t size = recv(socket, datagram.data(), datagram.size(), 0);
    if (size < 0 || (size == 0 && PollNow(socket, POLLRDHUP) != 0)) return;
    // One at a time: a datagram can hold hundreds of requests for a dump.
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

// Returns the port id, or minus an errno.
Result MakePair(UniqueFd& ours, UniqueFd& theirs) {
  // The names are shared with every other sandbox of this network namespace.
  constexpr int kAttempts = 8;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::array<int, 2> pair{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data()) != 0) return -errno;
    ours = UniqueFd(pair[0]);
    theirs = UniqueFd(pair[1]);
    uint32_t port = 0;
    if (getrandom(&port, sizeof port, 0) == sizeof port && port != 0 &&
        Bind(ours, NetlinkName::End::kBroker, port) &&
        Bind(theirs, NetlinkName::End::kProgram, port)) {
      return port;
    }
  }
  return -ENOBUFS;
}

}  // namespace

void GiveView(const Call& call) {
  call.listener->ReplyWithFd(call.notification.id, call.sandbox.config.view->fd(), true);
}

void OpenNetlink(const Call& call, int type) {
  const int kind = type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (kind != SOCK_RAW && kind != SOCK_DGRAM) return call.Reply(-ESOCKTNOSUPPORT);

  const auto ours = std::make_shared<UniqueFd>();
  UniqueFd theirs;
  const Result port = MakePair(*ours, theirs);
  if (port < 0) return call.Reply(port);
  if ((type & SOCK_NONBLOCK) != 0) fcntl(theirs.get(), F_SETFL, O_NONBLOCK);

  NetlinkSockets& sockets = call.sandbox.netlink_sockets;
  const auto serve = [call, ours, port, &sockets] {
    const absl::Cleanup leave = [&] { sockets.Remove(ours->get()); };
    ServeNetlink(call, ours->get(), static_cast<uint32_t>(port));
  };
  if (!sockets.Add(ours->get()) || !StartDetached(serve)) {
    sockets.Remove(ours->get());
    return call.Reply(-ENOBUFS);
  }
  call.listener->ReplyWithFd(call.notification.id, theirs.get(), (type & SOCK_CLOEXEC) != 0);
}

}  // namespace rdmashim::broker
