#include "broker/status.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "absl/cleanup/cleanup.h"
#include "audit/status_report.h"
#include "base/fd_passing.h"
#include "base/threads.h"
#include "broker/sandbox.h"

namespace rdmashim::broker {
namespace {

Json StatusOf(Sandbox& sandbox, pid_t first_process) {
  const Config& config = sandbox.config;
  sandbox.sessions.EndExited();
  Json status = {{"version", 1},
                 {"sandbox", sandbox.auditor.sandbox_id()},
                 {"pid", first_process},
                 {"program", audit::Identity::Of(first_process).program},
                 {"policy_file", config.policy_path},
                 {"policy", config.policy_hash},
                 {"mode", config.learning                          ? "learn"
                          : config.layers().job().policy.enforce() ? "enforce"
                                                                   : "audit"},
                 {"layers", audit::LayersToJson(config.layers())},
                 {"devices", Json::array()},
                 {"rdma_processes", sandbox.sessions.All().size()},
                 {"limits", Json::object()}};
  for (const grant::GrantedDevice& device : config.grant.rdma.Present()) {
    if (device.granted()) status["devices"].push_back(device.name);
  }
  status["gpus"] = Json::array();
  for (const grant::GrantedGpu& gpu : config.grant.gpus.gpus()) {
    if (gpu.granted()) status["gpus"].push_back(gpu.index);
  }
  for (const policy::KeyRow& row : policy::kKeys) {
    if (!row.IsLimit() || !config.layers().settings().Restricts(row.key)) continue;
    status["limits"][std::string(row.short_name())] = {
        {"used", sandbox.ledger.Used(row.syntax.resource)},
        {"limit", config.layers().settings()[row.key].number}};
  }
  status.update(sandbox.auditor.Summary());
  return status;
}

void Answer(Sandbox& sandbox, int server, pid_t first_process) {
  const UniqueFd client(accept4(server, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client) {
    usleep(100'000);  // out of fds, and the client still waits
    return;
  }
  const uid_t peer = PeerOf(client.get()).uid;
  if (peer != 0 && peer != geteuid()) return;
  // It fits the socket's buffer, so a client that does not read holds nothing up.
  const std::string text = Dump(StatusOf(sandbox, first_process));
  send(client.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

// One client at a time, and off the loop's thread, as a recount can take a while.
void AwaitClient(Sandbox& sandbox, const std::shared_ptr<UniqueFd>& server, pid_t first_process) {
  std::ignore = sandbox.loop.Once(server->get(), EPOLLIN, [&sandbox, server, first_process] {
    const auto answer = [&sandbox, server, first_process] {
      const absl::Cleanup again = [&] { AwaitClient(sandbox, server, first_process); };
      Answer(sandbox, server->get(), first_process);
    };
    if (!StartDetached(answer)) answer();
  });
}

}  // namespace

void ServeStatus(Sandbox& sandbox, UniqueFd server, pid_t first_process) {
  if (server) AwaitClient(sandbox, std::make_shared<UniqueFd>(std::move(server)), first_process);
}

}  // namespace rdmashim::broker
