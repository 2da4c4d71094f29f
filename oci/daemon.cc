#include "oci/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "audit/status_socket.h"
#include "base/capabilities.h"
#include "base/cgroups.h"
#include "base/daemonize.h"
#include "base/exit_status.h"
#include "base/fd_passing.h"
#include "base/log.h"
#include "base/threads.h"
#include "broker/dispatch.h"
#include "broker/status.h"
#include "host/nodes.h"

namespace rdmashim::oci {
namespace {

using Kind = ContainerRequest::Kind;

[[noreturn]] void End(const Container& container, int status) {
  std::error_code ignored;
  if (!container.keeps_folder || status != 0) {
    std::filesystem::remove_all(container.folder, ignored);
  }
  _exit(status);
}

UniqueFd Accept(const Container& container) {
  UniqueFd client(accept4(container.server.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const timeval timeout = {30, 0};
  setsockopt(client.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  return client;
}

ContainerRequest ReceiveRequest(const UniqueFd& client) {
  ContainerRequest request{};
  UniqueFd none;
  const bool heard =
      PeerOf(client.get()).uid == 0 && ReceiveWithFd(client.get(), &request, sizeof request, none);
  return heard ? request : ContainerRequest{};
}

std::shared_ptr<const broker::Listener> TakeListener(const Container& container,
                                                     const UniqueFd& client) {
  char byte = 0;
  UniqueFd listener;
  if (!SendWithFd(client.get(), &container.confinement, sizeof container.confinement, -1) ||
      !ReceiveWithFd(client.get(), &byte, 1, listener) || !listener) {
    return nullptr;
  }
  return std::make_shared<const broker::Listener>(std::move(listener));
}

void Acknowledge(const UniqueFd& client) { SendWithFd(client.get(), "", 1, -1); }

// Until the hook calls, only the runtime and the host's hooks run, and they may do as they would.
// No node is handed out.
UniqueFd AwaitHook(const Container& container, const broker::Listener& listener,
                   ContainerRequest& request) {
  while (true) {
    std::array<pollfd, 2> waits = {
        {{listener.fd(), POLLIN, 0}, {container.server.get(), POLLIN, 0}}};
    poll(waits.data(), waits.size(), -1);
    if ((waits[0].revents & POLLHUP) != 0) End(container, kFailureStatus);
    if (waits[0].revents != 0) {
      if (const std::optional<seccomp_notif> call = listener.Receive()) listener.Continue(call->id);
      continue;
    }
    UniqueFd hook = Accept(container);
    request = ReceiveRequest(hook);
    if (request.kind == Kind::kBegin) return hook;
  }
}

// The cgroup is all that stops a node being made, or reopened through /proc/self/fd. A runtime may
// ignore the spec's rules, and a hook may add to them, so a process goes there and tries.
absl::Status CheckDeviceCgroup(pid_t process, std::span<const protocol::NodePattern> guarded) {
  const pid_t child = fork();
  if (child == 0) {
    if (!(std::ofstream(CgroupOf(process, "devices") + "/cgroup.procs") << "0").flush()) _exit(1);
    for (const host::HostNode& node : host::HostNodes()) {
      if (!sandbox::IsAmong(guarded, node.number)) continue;
      for (const int right : {R_OK, W_OK}) {
        if (access(node.path.c_str(), right) == 0 || errno != EPERM) _exit(1);
      }
    }
    _exit(0);
  }
  int status = 1;
  if (child > 0 && waitpid(child, &status, 0) == child && status == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the container's device cgroup does not keep it from the nodes; turn cgroups on, and have no "
      "hook add devices");
}

// rdma_cm works in the caller's network namespace, and /sys shows that of whoever mounted it.
absl::Status EnterNetwork(pid_t process) {
  const UniqueFd network(
      open(absl::StrCat("/proc/", process, "/ns/net").c_str(), O_RDONLY | O_CLOEXEC));
  const UniqueFd cgroups(syscall(SYS_open_tree, AT_FDCWD, kCgroupMount,
                                 OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE));
  if (setns(network.get(), CLONE_NEWNET) != 0 || unshare(CLONE_NEWNS) != 0 ||
      mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0 ||
      umount2("/sys", MNT_DETACH) != 0 ||
      mount("sysfs", "/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr) != 0 ||
      syscall(SYS_move_mount, cgroups.get(), "", AT_FDCWD, kCgroupMount, MOVE_MOUNT_F_EMPTY_PATH) !=
          0) {
    return absl::ErrnoToStatus(errno, "the broker cannot enter the container's network namespace");
  }
  return absl::OkStatus();
}

absl::StatusOr<broker::Config> Begin(const Container& container, pid_t process) {
  absl::Status status = CheckDeviceCgroup(
      process, std::span(container.confinement.guarded).first(container.confinement.patterns));
  if (status.ok()) status = EnterNetwork(process);
  // These are for reading /proc, opening nodes and setting a caller's limits. No command uses them.
  constexpr uint64_t kOwn = CapabilityBit(CAP_SYS_PTRACE) | CapabilityBit(CAP_DAC_OVERRIDE) |
                            CapabilityBit(CAP_SYS_RESOURCE);
  if (status.ok()) {
    status = Harden(~(kOwn | (container.capabilities & ~kForbiddenCapabilities)));
  }
  if (!status.ok()) return status;
  return broker::Configure(container.policy, container.options);
}

// Each `exec` brings a listener of its own for the same sandbox.
void ServeJoins(const Container& container, broker::Sandbox& sandbox) {
  while (true) {
    const auto client = std::make_shared<UniqueFd>(Accept(container));
    const auto serve = [&container, &sandbox, client] {
      const std::string file = ExecFile(container.folder, PeerOf(client->get()).pid);
      if (ReceiveRequest(*client).kind != Kind::kJoin) return;
      const std::shared_ptr<const broker::Listener> listener = TakeListener(container, *client);
      if (listener && broker::Serve(sandbox, listener, [file] { unlink(file.c_str()); })) {
        Acknowledge(*client);
      }
    };
    if (!*client || !StartDetached(serve)) usleep(100'000);  // out of fds or threads
  }
}

}  // namespace

std::string ExecFile(const std::string& folder, pid_t runtime) {
  return absl::StrCat(folder, "/exec-", runtime, ".json");
}

UniqueFd ContainerSocket(const std::string& folder, SocketEnd end) {
  return UnixSocket(SOCK_SEQPACKET, folder + "/socket", end);
}

void RunContainerDaemon(Container container) {
  RaiseLimits();
  AvoidStarving();
  BlockAllSignals();

  container.server = TakeOverStandardFds(std::move(container.server));
  std::optional<audit::Destination>& log = container.log;
  Detach({container.server.get(), container.lock.get(), log ? log->fd() : -1,
          log ? log->folder_fd() : -1});
  ForkUnderResumingParent();
  // Again, so that a client learns this process's id from the socket.
  listen(container.server.get(), 64);

  pollfd first = {container.server.get(), POLLIN, 0};
  ContainerRequest request{};
  UniqueFd client = poll(&first, 1, 30'000) == 1 ? Accept(container) : UniqueFd();
  const std::shared_ptr<const broker::Listener> listener =
      ReceiveRequest(client).kind == Kind::kJoin ? TakeListener(container, client) : nullptr;
  if (!listener) End(container, kFailureStatus);
  Acknowledge(client);

  client = AwaitHook(container, *listener, request);
  // Before Begin enters the container's namespaces, where the host could not reach it.
  const std::string id = audit::NewSandboxId();
  UniqueFd status_server = audit::ListenForStatus(id);
  absl::StatusOr<broker::Config> config = Begin(container, request.container);
  ContainerReply reply{};
  if (!config.ok()) {
    Log(LogLevel::kError, std::string(config.status().message()));
    config.status().message().copy(reply.data(), reply.size() - 1);
    SendWithFd(client.get(), &reply, sizeof reply, -1);
    // The runtime still needs its bundle, to take the container down.
    pollfd hung_up = {listener->fd(), 0, 0};
    PointAtNull(STDERR_FILENO);
    poll(&hung_up, 1, 30'000);
    End(container, kFailureStatus);
  }

  broker::Sandbox sandbox(id, *std::move(config), std::move(log));
  broker::ServeStatus(sandbox, std::move(status_server), request.container);
  const auto end = [&] {
    sandbox.Finish();
    End(container, 0);
  };
  if (!broker::Serve(sandbox, listener, end) ||
      !StartDetached([&] { ServeJoins(container, sandbox); })) {
    End(container, kFailureStatus);
  }
  PointAtNull(STDERR_FILENO);  // the engine reads the runtime's output to its end
  SendWithFd(client.get(), &reply, sizeof reply, -1);
  client = UniqueFd();
  while (true) sandbox.loop.Step();
}

}  // namespace rdmashim::oci
