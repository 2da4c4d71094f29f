#include "oci/container.h"

#include <poll.h>
#include <sys/socket.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/fd_passing.h"
#include "confine/device_cgroup.h"
#include "confine/enter.h"
#include "control/state_folders.h"

namespace rdmashim::oci {

std::string ExecFile(const std::string& folder, pid_t runtime) {
  return absl::StrCat(folder, "/exec-", runtime, ".json");
}

UniqueFd ContainerSocket(const std::string& folder, SocketEnd end) {
  return UnixSocket(SOCK_SEQPACKET, folder + "/socket", end);
}

absl::Status JoinContainer(const UniqueFd& broker) {
  const auto dead = [] {
    return absl::UnavailableError("the container's broker does not answer; restart the container");
  };
  const timeval timeout = {30, 0};
  setsockopt(broker.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  const ContainerRequest request = {ContainerRequest::Kind::kJoin};
  protocol::Confinement confinement{};
  UniqueFd none;
  if (!SendWithFd(broker.get(), &request, sizeof request, -1) ||
      !ReceiveWithFd(broker.get(), &confinement, sizeof confinement, none)) {
    return dead();
  }
  Text error;
  const UniqueFd listener = confine::InstallFilter(confinement, error);
  if (!listener) return absl::FailedPreconditionError(error.c_str());
  char byte = 0;
  const bool served = SendWithFd(broker.get(), &byte, 1, listener.get()) &&
                      ReceiveWithFd(broker.get(), &byte, 1, none);
  return served ? absl::OkStatus() : dead();
}

ContainerRequest Container::Receive(const UniqueFd& client) {
  ContainerRequest request{};
  UniqueFd none;
  return ReceiveWithFd(client.get(), &request, sizeof request, none) ? request : ContainerRequest{};
}

std::shared_ptr<const broker::Listener> Container::TakeListener(const UniqueFd& client) const {
  char byte = 0;
  UniqueFd listener;
  if (!SendWithFd(client.get(), &confinement, sizeof confinement, -1) ||
      !ReceiveWithFd(client.get(), &byte, 1, listener) || !listener) {
    return nullptr;
  }
  return std::make_shared<const broker::Listener>(std::move(listener));
}

void Container::Acknowledge(const UniqueFd& client) { SendWithFd(client.get(), "", 1, -1); }

UniqueFd Container::AwaitHook(const broker::Listener& listener, pid_t& process) const {
  while (listener.AnswerAllUntil(server.get(), 0)) {
    UniqueFd hook = AcceptRoot(server);
    const ContainerRequest request = Receive(hook);
    process = request.container;
    if (request.kind == ContainerRequest::Kind::kBegin) return hook;
  }
  return {};
}

absl::Status Container::CheckDeviceCgroup(pid_t process) const {
  const absl::StatusOr<confine::AllowedNodes> allowed =
      confine::ProbeDeviceCgroup(process, confinement.Guarded());
  if (allowed.ok() && allowed->to_root.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the container's device cgroup does not keep it from the nodes (",
                   allowed.ok() ? allowed->to_root[0].path + " opens" : allowed.status().message(),
                   "); turn cgroups on, and have no hook or inner runtime add devices"));
}

void Container::AnswerHook(const UniqueFd& hook, const absl::Status& status,
                           const broker::Listener& listener) {
  ContainerReply reply{};
  status.message().copy(reply.data(), reply.size() - 1);
  SendWithFd(hook.get(), &reply, sizeof reply, -1);
  pollfd hung_up = {listener.fd(), 0, 0};
  if (!status.ok()) poll(&hung_up, 1, 30'000);
}

void Container::RemoveFolder(bool has_run) const {
  control::MarkEnded(description.folder);
  std::error_code ignored;
  if (!description.keeps_folder || !has_run)
    std::filesystem::remove_all(description.folder, ignored);
}

}  // namespace rdmashim::oci
