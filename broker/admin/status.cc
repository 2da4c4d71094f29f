#include "broker/admin/status.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "broker/rdma/objects/sample.h"
#include "control/status_report.h"

namespace rdmashim::broker {
namespace {

// Those of any member.
void AddDevices(Sandbox& sandbox, Json& status) {
  std::set<std::string> devices;
  std::set<unsigned> gpus;
  std::set<std::string> containers;
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    const std::shared_ptr<Generation> now = member->Current();
    const grant::Grant& grant = now->config.grant;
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

void AddUse(Sandbox& sandbox, const policy::Policy& settings, Json& status) {
  Ledger& ledger = sandbox.common().ledger;
  status["limits"] = Json::object();
  for (const policy::KeyRow& row : policy::kKeys) {
    if (!row.IsLimit()) continue;
    const std::string name(row.short_name());
    const uint64_t used = ledger.Used(row.syntax.resource);
    status["used"][name] = used;
    if (settings.Restricts(row.key))
      status["limits"][name] = {{"used", used}, {"limit", settings[row.key].number}};
  }
}

// On iWARP a QP's peer is known only to its id.
void AddIwarpPeers(ConnectedIds& ids, std::vector<control::Connection>& connections) {
  std::map<std::pair<std::string, uint32_t>, control::Connection> by_qp;
  for (const auto& [number, id] : ids.All()) {
    if (id.iwarp) by_qp[{id.device, id.qp}] = id.Describe();
  }
  for (control::Connection& one : connections) {
    auto found = by_qp.empty() || !one.qp ? decltype(by_qp)::node_type()
                                          : by_qp.extract({one.device, *one.qp});
    if (!found) continue;
    found.mapped().state = one.state;
    one = std::move(found.mapped());
  }
  for (auto& [qp, one] : by_qp) {
    one.state = control::kQpStateNames.back();
    connections.push_back(std::move(one));
  }
}

}  // namespace

std::vector<control::Connection> ConnectionsOf(Sandbox& sandbox, absl::Duration interval) {
  Common& common = sandbox.common();
  common.sessions.EndExited();
  for (const std::shared_ptr<Session>& session : common.sessions.All())
    session->TakeNewQps(common.qps);
  std::vector<control::Connection> connections =
      SampleConnections(common.qps.All(), ContextFiles(common.ledger), interval);
  AddIwarpPeers(common.cm_ids.connected, connections);
  return connections;
}

Json StatusOf(Sandbox& sandbox) {
  const auto [first_process, cgroup] = sandbox.FirstProcess();
  const std::shared_ptr<Generation> now = sandbox.first()->Current();
  const Config& config = now->config;
  Sessions& sessions = sandbox.common().sessions;
  sessions.EndExited();
  Json status = {{"version", 1},
                 {"sandbox", sandbox.id()},
                 {"pid", first_process},
                 {"program", first_process == 0 ? "" : audit::Identity::Of(first_process).program},
                 {"policy_file", config.files.path},
                 {"policy", config.files.hash},
                 {"mode", config.learning                          ? "learn"
                          : config.layers().job().policy.enforce() ? "enforce"
                                                                   : "audit"},
                 {"layers", control::LayersToJson(config.layers())},
                 {"generation", config.files.generation},
                 {"changes", sandbox.Changes()},
                 {"cgroup", cgroup},
                 {"view_inodes", sandbox.first()->Views()},
                 {"rdma_processes", sessions.All().size()}};
  status.update(sandbox.first()->auditor->owner());
  AddDevices(sandbox, status);
  AddUse(sandbox, config.layers().settings(), status);
  status.update(sandbox.Summary());
  return status;
}

}  // namespace rdmashim::broker
