#include "broker/admin/change.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/files.h"
#include "broker/admin/leftovers.h"
#include "broker/admin/sweep.h"
#include "control/status_report.h"
#include "policy/cut.h"

namespace rdmashim::broker {
namespace {

using control::ControlRequest;

absl::Status PlanCut(Sandbox& sandbox, const policy::Value& peers, ChangePlan& plan) {
  absl::Status status;
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    status.Update(plan.Add(member, policy::WithCut(member->Current()->config.files, peers)));
  }
  return status;
}

absl::Status PlanApply(Sandbox& sandbox, const std::optional<policy::OwnPolicy>& own,
                       ChangePlan& plan) {
  if (own && sandbox.first()->start->learning) {
    return absl::FailedPreconditionError(
        "it runs under `rdmashim learn`, and has no policy of its own to replace");
  }
  const absl::StatusOr<policy::PolicyFiles> first = policy::Reload(sandbox.policy(), own);
  if (!first.ok()) return first.status();
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    absl::StatusOr<policy::PolicyFiles> files =
        policy::WithNamedPolicies(*first, member->Current()->config.files.names);
    const absl::Status status = files.ok() ? plan.Add(member, *std::move(files)) : files.status();
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

// Each shim keeps the rules that it was first given, and would refuse by those.
void TellShims(Sessions& sessions, const ChangePlan& plan) {
  for (const std::shared_ptr<Session>& session : sessions.All()) {
    session->mailbox().early_check = false;
    session->mailbox().hides_dmabuf =
        !plan.StepOf(session->owner()->member).after->config.rules.dmabuf;
  }
}

// Otherwise a log would just end, with no word of who ended it.
void RecordInLogsThatEnd(const ChangePlan& plan, const ucred& caller) {
  for (const auto& [id, step] : plan.steps()) {
    const std::string next = step.after->config.layers().settings().audit_file();
    if (step.member != step.root.get() ||
        next == step.before->config.layers().settings().audit_file())
      continue;
    std::ignore =
        step.member->auditor->RecordOther("apply", audit::Identity::Of(caller.pid),
                                          {{"uid", caller.uid},
                                           {"generation", step.after->config.files.generation},
                                           {"next_log", next.empty() ? Json() : Json(next)}});
  }
}

void RecordChange(Sandbox& sandbox, const ControlRequest& request, const ucred& caller,
                  const Sweep& sweep) {
  const char* const event = request.command == ControlRequest::Command::kCut ? "cut" : "apply";
  const std::shared_ptr<Generation> now = sandbox.first()->Current();
  Json fields = {{"uid", caller.uid}};
  // Who it was before sudo or su.
  uint32_t login = UINT32_MAX;
  if (absl::SimpleAtoi(ReadAttribute(absl::StrCat("/proc/", caller.pid, "/loginuid")), &login) &&
      login != UINT32_MAX) {
    fields["login_uid"] = login;
  }
  fields["generation"] = now->config.files.generation;
  if (request.command == ControlRequest::Command::kCut) fields["peers"] = request.peers;
  fields["layers"] = control::LayersToJson(now->config.layers());
  fields[request.keep ? "kept" : "cut"] = sweep.refused.size();
  fields["not_taken_back"] = sweep.not_taken_back.size();

  // Once in each log that the members have.
  const audit::Identity who = audit::Identity::Of(caller.pid);
  std::set<std::string> logs;
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    const std::string log = member->Current()->config.layers().settings().audit_file();
    if (logs.contains(log) && !audit::Destination::IsInherited(log)) continue;
    if (member->auditor->RecordOther(event, who, fields)) logs.insert(log);
  }
  fields.erase("layers");
  fields.update({{"time", audit::FormatTime(absl::Now())}, {"event", event}, {"pid", caller.pid}});
  sandbox.NoteChange(std::move(fields));
}

}  // namespace

absl::StatusOr<Json> Change(Sandbox& sandbox, const ControlRequest& request, const ucred& caller,
                            absl::FunctionRef<bool()> confirm) {
  const bool is_cut = request.command == ControlRequest::Command::kCut;
  const absl::StatusOr<policy::Value> peers = policy::ParseCutPeers(request.peers);
  if (!peers.ok()) return peers.status();
  Common& common = sandbox.common();
  const std::lock_guard lock(common.changing);
  ChangePlan plan;
  absl::Status status =
      is_cut ? PlanCut(sandbox, *peers, plan) : PlanApply(sandbox, request.own, plan);
  if (status.ok() && !request.dry_run) status = plan.OpenLogs();
  if (!status.ok()) return status;
  if (!confirm()) return absl::CancelledError("its caller has given up");

  bool settled = true;
  if (!request.dry_run) {
    RecordInLogsThatEnd(plan, caller);
    plan.Commit();
    // Or a modify_qp that the old policy allowed could connect a QP after the sweep.
    settled = plan.AwaitEarlierCalls();
    TellShims(common.sessions, plan);
  }
  common.sessions.EndExited();
  const ContextFiles files(common.ledger);
  Sweep sweep = Sweep::Run(common, plan, files,
                           {.ends = !request.dry_run && !request.keep,
                            .is_cut_of_some_peers = is_cut && !request.peers.empty()});
  Leftovers& leftovers = sweep.not_taken_back;
  if (!settled) {
    leftovers.insert(
        "a command that the earlier policy allowed is stuck in the broker, and may "
        "yet take effect; see dmesg, and try again");
  }
  AddUnseenTraffic(common, plan, leftovers);
  if (is_cut) {
    AddUnmatchedPeers(plan, *peers, leftovers);
  } else {
    AddGrants(common, plan, leftovers);
    if (!common.ledger.CatchUp()) {
      leftovers.insert(
          "a context lives on where the broker cannot reach it, so a new limit leaves "
          "out what the job has already; end the process that hides it");
    }
  }
  if (!request.dry_run) RecordChange(sandbox, request, caller, sweep);
  const Config& config = plan.steps().begin()->second.after->config;
  Json answer = sandbox.Owner();
  answer["generation"] = config.files.generation - (request.dry_run ? 1 : 0);
  answer["not_taken_back"] = leftovers;
  answer["warnings"] = is_cut ? std::vector<std::string>() : config.warnings;
  answer["connections"] = control::PackConnections(sweep.refused);
  return answer;
}

}  // namespace rdmashim::broker
