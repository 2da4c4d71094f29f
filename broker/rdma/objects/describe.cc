#include "broker/rdma/objects/describe.h"

#include <algorithm>

namespace rdmashim::broker {
namespace {

uint64_t AgeOf(absl::Duration age) {
  return static_cast<uint64_t>(std::max<int64_t>(absl::ToInt64Seconds(age), 0));
}

Json FlowFields(const control::Connection& connection) {
  Json fields = {{"device", connection.device}};
  if (connection.qp) fields["qp"] = *connection.qp;
  if (!connection.type.empty()) fields["type"] = connection.type;
  if (!connection.source.empty()) fields["source"] = connection.source;
  fields["peer"] = connection.peer;
  if (connection.peer_qp) fields["peer_qp"] = *connection.peer_qp;
  if (connection.asked) {
    fields["asked"] = control::ToJson(*connection.asked);
    fields["used"] = control::ToJson(*connection.used);
  }
  return fields;
}

}  // namespace

control::Connection ConnectionOf(const Owner& owner, absl::Time since) {
  return {.pid = owner.identity.process,
          .program = owner.identity.program,
          .rank = owner.identity.rank,
          .container = owner.auditor->owner().value("container", ""),
          .age_seconds = AgeOf(absl::Now() - since)};
}

control::Connection QpDescriber::Describe(const Qp& qp) {
  if (qp.owner != owner_) {
    owner_ = qp.owner;
    of_owner_ = ConnectionOf(*owner_, now_);
    of_owner_.device = device_.name;
  }
  control::Connection connection = of_owner_;
  connection.age_seconds = AgeOf(now_ - qp.since);
  connection.qp = qp.firmware_number ? qp.firmware_number : qp.number;
  for (const policy::Word& word : policy::kQpTypeWords) {
    if (word.value == qp.type) connection.type = word.name.view();
  }
  if (!qp.settings.path || !qp.HasConnectedType() || qp.state < verbs::QpState::kRtr) {
    return connection;
  }
  const verbs::Path& path = *qp.settings.path;
  const Source& source =
      sources_.try_emplace({path.port, path.is_global, path.sgid_index}, device_, path)
          .first->second;
  connection.source = source.Text(path);
  std::string& peer = peers_[{source.GoesByLid(path) ? path.dlid : -1, path.dgid}];
  if (peer.empty()) peer = source.PeerText(path);
  connection.peer = peer;
  connection.peer_qp = qp.peer_qp;
  connection.used = control::PathValues::Of(path);
  if (qp.asked != connection.used) connection.asked = qp.asked;
  return connection;
}

void RecordBegin(const Owner& owner, const control::Connection& connection) {
  owner.auditor->RecordOther("begin", owner.identity, FlowFields(connection));
}

void RecordEnd(const Owner& owner, const control::Connection& connection, absl::Time began,
               const char* reason) {
  Json fields = FlowFields(connection);
  fields["began"] = audit::FormatTime(began);
  fields["reason"] = reason;
  owner.auditor->RecordOther("end", owner.identity, fields);
}

}  // namespace rdmashim::broker
