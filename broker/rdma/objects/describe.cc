#include "broker/rdma/objects/describe.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "policy/values.h"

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

const QpDescriber::LocalEnd& QpDescriber::LocalEndOf(const verbs::Path& path) {
  const auto [found, fresh] = local_ends_.try_emplace({path.port, path.is_global, path.sgid_index});
  LocalEnd& end = found->second;
  if (!fresh) return end;
  const host::Port port(device_, path.port);
  end.infiniband = port.IsInfiniBand();
  if (path.is_global) end.gid = port.GidAt(path.sgid_index);
  if (end.gid) end.gid_text = policy::FormatAddress(*end.gid);
  const auto lids = end.infiniband ? port.Lids() : std::nullopt;
  if (lids) end.lid_text = absl::StrCat("lid:", lids->first);
  return end;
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
  const LocalEnd& end = LocalEndOf(path);
  const bool by_lid = end.infiniband && (!end.gid || verbs::SameSubnet(*end.gid, path.dgid));
  connection.source = by_lid ? end.lid_text : end.gid_text;
  std::string& peer = peers_[{by_lid ? path.dlid : -1, path.dgid}];
  if (peer.empty())
    peer = by_lid ? absl::StrCat("lid:", path.dlid) : policy::FormatAddress(path.dgid);
  connection.peer = peer;
  connection.peer_qp = qp.peer_qp;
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
