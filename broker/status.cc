#include "broker/status.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <set>
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "audit/status_report.h"
#include "base/fd_passing.h"
#include "base/threads.h"
#include "broker/sandbox.h"

namespace rdmashim::broker {
namespace {

// Those of any member.
void AddDevices(Sandbox& sandbox, Json& status) {
  std::set<std::string> devices;
  std::set<unsigned> gpus;
  std::set<std::string> containers;
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    const grant::Grant& grant = member->config.grant;
    for (const grant::GrantedDevice& device : grant.rdma.Present()) {
      if (device.granted()) devices.insert(device.name);
    }
    for (const grant::GrantedGpu& gpu : grant.gpus.gpus()) {
      if (gpu.granted()) gpus.insert(gpu.index);
    }
    containers.insert(member->auditor->owner().value("container", ""));
  }
  status["devices"] = devices;
  status["gpus"] = gpus;
  containers.erase("");
  if (!containers.empty()) status["container"] = absl::StrJoin(containers, ",");
}

void AddUse(Sandbox& sandbox, Json& status) {
  Ledger& ledger = sandbox.common().ledger;
  Census census;
  std::vector<DeviceFile> files;
  for (const std::shared_ptr<Session>& session : sandbox.common().sessions.All()) {
    std::ranges::move(session->Files(), std::back_inserter(files));
  }
  const bool counts_all = std::ranges::all_of(policy::kKeys, [&](const policy::KeyRow& row) {
    return !row.IsLimit() || ledger.Counts(row.syntax.resource);
  });
  for (const DeviceFile& file : files) {
    if (file.verbs && !counts_all) census.Add(file.verbs->fd(), file.verbs->vendor().driver);
  }
  const policy::Policy& settings = sandbox.first()->config.layers().settings();
  status["limits"] = Json::object();
  for (const policy::KeyRow& row : policy::kKeys) {
    if (!row.IsLimit()) continue;
    const verbs::Resource resource = row.syntax.resource;
    const std::string name(row.short_name());
    const uint64_t used = ledger.Counts(resource) ? ledger.Used(resource) : census.Used(resource);
    status["used"][name] = used;
    if (settings.Restricts(row.key))
      status["limits"][name] = {{"used", used}, {"limit", settings[row.key].number}};
  }
}

Json StatusOf(Sandbox& sandbox) {
  const pid_t first_process = sandbox.first_process();
  const Config& config = sandbox.first()->config;
  Sessions& sessions = sandbox.common().sessions;
  sessions.EndExited();
  Json status = {{"version", 1},
                 {"sandbox", sandbox.id()},
                 {"pid", first_process},
                 {"program", first_process == 0 ? "" : audit::Identity::Of(first_process).program},
                 {"policy_file", config.policy_path},
                 {"policy", config.policy_hash},
                 {"mode", config.learning                          ? "learn"
                          : config.layers().job().policy.enforce() ? "enforce"
                                                                   : "audit"},
                 {"layers", audit::LayersToJson(config.layers())},
                 {"rdma_processes", sessions.All().size()}};
  status.update(sandbox.first()->auditor->owner());
  AddDevices(sandbox, status);
  AddUse(sandbox, status);
  status.update(sandbox.Summary());
  return status;
}

void Answer(Sandbox& sandbox, int server, uid_t user) {
  const UniqueFd client(accept4(server, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!client) {
    usleep(100'000);  // out of fds, and the client still waits
    return;
  }
  const uid_t peer = PeerOf(client.get()).uid;
  if (peer != 0 && peer != user) return;
  // It fits the socket's buffer, so a client that does not read holds nothing up.
  const std::string text = Dump(StatusOf(sandbox));
  send(client.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

// One client at a time, and off the loop's thread, as a recount can take a while.
void AwaitClient(Sandbox& sandbox, const std::shared_ptr<UniqueFd>& server, uid_t user) {
  std::ignore = sandbox.common().loop.Once(server->get(), EPOLLIN, [&sandbox, server, user] {
    const auto answer = [&sandbox, server, user] {
      const absl::Cleanup again = [&] { AwaitClient(sandbox, server, user); };
      Answer(sandbox, server->get(), user);
    };
    if (!StartDetached(answer)) answer();
  });
}

}  // namespace

void ServeStatus(Sandbox& sandbox, UniqueFd server, uid_t user) {
  if (server) AwaitClient(sandbox, std::make_shared<UniqueFd>(std::move(server)), user);
}

}  // namespace rdmashim::broker
