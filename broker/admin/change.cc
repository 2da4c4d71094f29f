#include "broker/admin/change.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/files.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "broker/admin/leftovers.h"
#include "broker/admin/notice.h"
#include "broker/admin/old_paths.h"
#include "broker/admin/status.h"
#include "broker/admin/sweep.h"
#include "policy/cut.h"
#include "policy/hosts.h"
#include "policy/types.h"

namespace rdmashim::broker {
namespace {

using Action = control::ChangeRequest::Action;
using policy::PolicyFiles;

// The files that a change gives each member.
class NextFiles {
 public:
  // Reads and compiles all that it can, so that little is left to do under the lock.
  static absl::StatusOr<NextFiles> Read(Sandbox& sandbox, const control::ChangeRequest& request) {
    NextFiles next(request, sandbox.policy());
    ASSIGN_OR_RETURN(next.peers_, policy::ParseCutPeers(request.peers));
    if (request.action == Action::kCut && IsOnlyObserved(sandbox)) {
      return absl::FailedPreconditionError(
          "it is only observed, so nothing could keep it from connecting again; end the job");
    }
    if (request.action != Action::kApply) return next;
    if (request.own && sandbox.base()->start->scope.learning) {
      return absl::FailedPreconditionError(
          "it runs under `rdmashim learn`, and has no policy of its own to replace");
    }
    ASSIGN_OR_RETURN(next.base_, policy::Reload(next.base_, request.own));
    for (const auto& member : sandbox.Members()) RETURN_IF_ERROR(next.Of(*member).status());
    return next;
  }

  // Whether another change has come between.
  [[nodiscard]] bool IsStale(const Sandbox& sandbox) const {
    return request_.action == Action::kApply && sandbox.policy().generation + 1 != base_.generation;
  }
  [[nodiscard]] const policy::Value& peers() const { return peers_; }

  absl::StatusOr<PolicyFiles> Of(Member& member) {
    const PolicyFiles now = member.Current()->config.files;
    if (request_.action == Action::kCut) return policy::WithCut(now, peers_, request_.reason);
    if (request_.action == Action::kUncut) return policy::WithoutCut(now, peers_);
    const auto [named, fresh] = by_names_.try_emplace(now.names);
    if (fresh) named->second = policy::WithNamedPolicies(base_, now.names);
    if (named->second.ok() || member.listeners != 0) return named->second;
    // The file of a step that has ended may have gone too, which must not fail the whole change.
    return policy::WithNamedPolicies(base_, now.names, now.layers.all());
  }

 private:
  NextFiles(const control::ChangeRequest& request, PolicyFiles base)
      : request_(request), base_(std::move(base)) {}

  const control::ChangeRequest& request_;
  PolicyFiles base_;
  policy::Value peers_;
  std::map<std::vector<std::string>, absl::StatusOr<PolicyFiles>> by_names_;
};

// The files whose text differs between the generations, or that only one of them has.
control::Texts ChangedFiles(const ChangePlan& plan) {
  std::set<std::string> changed;
  const auto compare = [&](const Generation& one, const Generation& other) {
    const std::vector<policy::Layer>& others = other.config.files.layers.all();
    for (const policy::Layer& layer : one.config.files.layers.all()) {
      if (layer.path.empty()) continue;
      const auto same = std::ranges::find_if(others, [&](const policy::Layer& candidate) {
        return candidate.path == layer.path && candidate.hash == layer.hash;
      });
      const auto peers = [](const policy::Layer& of) {
        const policy::Value& value = of.policy[policy::Key::kPeers];
        return std::tie(value.addresses.ranges(), value.numbers.ranges());
      };
      if (same == others.end()) changed.insert(layer.path);
      if (same != others.end() && peers(*same) != peers(layer)) changed.insert(policy::kHostsPath);
    }
  };
  for (const auto& [id, step] : plan.steps()) {
    compare(*step.before, *step.after);
    compare(*step.after, *step.before);
  }
  return {changed.begin(), changed.end()};
}

// Returns whether the calls that the earlier generations judged have all ended.
bool Commit(Resources& resources, ChangePlan& plan, const ucred& caller) {
  // A log that this change ends would otherwise just stop, with no word of who ended it.
  for (const auto& [id, step] : plan.steps()) {
    const std::string next = step.after->config.layers().settings().audit_file();
    if (step.member != step.root || next == step.before->config.layers().settings().audit_file())
      continue;
    std::ignore =
        step.member->auditor->RecordOther("apply", audit::Identity::Of(caller.pid),
                                          {{"uid", caller.uid},
                                           {"generation", step.after->config.files.generation},
                                           {"next_log", next.empty() ? Json() : Json(next)}});
  }
  plan.Commit();
  // A modify_qp that the old policy allowed must not connect a QP after the sweep.
  const bool drained = plan.AwaitEarlierCalls();
  // Each shim keeps the rules that it was first given, and would refuse by those.
  for (const std::shared_ptr<Session>& session : resources.sessions.All()) {
    session->mailbox().early_check = false;
    plan.StepOf(session->owner()->member).after->config.TellShim(session->mailbox());
    ++session->mailbox().changes;
  }
  resources.cm_ids.answers.TakeBackAll();
  return drained;
}

Sweep SweepAfter(Sandbox& sandbox, const control::ChangeRequest& request, const ChangePlan& plan,
                 const policy::Value& peers, control::Texts& warnings) {
  Resources& resources = sandbox.resources();
  const bool is_cut = request.action == Action::kCut;
  bool told = request.dry_run;
  const auto tell = [&](const std::string& line) {
    if (!std::exchange(told, true) && !TellJob(resources.sessions, line))
      warnings.emplace_back("the job's stderr has not taken the line that says so");
  };
  const auto tell_rule = [&](policy::Key rule) {
    if (told) return;
    tell(absl::StrCat("an operator has changed this job's policy, and cut the connections that ",
                      policy::NameOf(rule), " now refuses"));
  };
  resources.sessions.EndExited();
  if (is_cut) {
    const size_t named = request.peers.size();
    tell(absl::StrCat("an operator has cut this job's RDMA connections",
                      named == 0 ? "" : " to " + Printable(request.peers[0]),
                      named <= 1 ? "" : absl::StrCat(" and ", named - 1, " more"),
                      request.reason.empty() ? "" : ": " + Printable(request.reason)));
  }
  const std::unique_ptr<ContextFiles> files = sandbox.FindContextFiles();
  Sweep sweep = Sweep::Run(
      resources, plan, *files,
      {request.dry_run, !request.dry_run && !request.keep, is_cut && !peers.unbounded, tell_rule});
  Leftovers& leftovers = sweep.not_taken_back;
  AddUnseenTraffic(resources, plan, leftovers);
  if (is_cut) {
    AddUnmatchedPeers(plan, peers, leftovers);
    return sweep;
  }
  AddGrants(resources, plan, leftovers);
  if (!resources.ledger.CatchUp()) {
    leftovers.insert(
        "a context lives on where the broker cannot reach it, so a new limit leaves "
        "out what the job has already; end the process that hides it");
  }
  return sweep;
}

void RecordChange(Sandbox& sandbox, const control::ChangeRequest& request, const ucred& caller,
                  const Sweep& sweep) {
  const char* const event = request.kEvents[static_cast<size_t>(request.action)];
  const std::shared_ptr<Generation> now = sandbox.base()->Current();
  Json fields = {{"uid", caller.uid}};
  // The caller's user before sudo or su.
  uint32_t login = UINT32_MAX;
  if (absl::SimpleAtoi(ReadAttribute(absl::StrCat("/proc/", caller.pid, "/loginuid")), &login) &&
      login != UINT32_MAX) {
    fields["login_uid"] = login;
  }
  constexpr size_t kLongestAsker = 400;
  if (caller.uid == 0 && !request.asked_by.empty())
    fields["asked_by"] = request.asked_by.substr(0, kLongestAsker);
  fields["generation"] = now->config.files.generation;
  if (request.action != Action::kApply) fields["peers"] = request.peers;
  if (!request.reason.empty()) fields["reason"] = request.reason;
  fields["layers"] = control::ToJson(control::Summarize(now->config.layers()));
  fields[request.keep ? "kept" : "cut"] = sweep.refused.size();
  fields["not_taken_back"] = sweep.not_taken_back.size();

  // The record goes once to each log that the members have.
  const audit::Identity who = audit::Identity::Of(caller.pid);
  std::set<std::string> logs;
  for (const std::shared_ptr<Member>& member : sandbox.Members()) {
    const std::string log = member->Current()->config.layers().settings().audit_file();
    if (logs.contains(log) && !audit::Destination::IsInherited(log)) continue;
    if (member->auditor->RecordOther(event, who, fields)) logs.insert(log);
  }
  // `status` stays small, however long the list.
  constexpr size_t kMostPeersKept = 16;
  if (request.peers.size() > kMostPeersKept) {
    fields["peers"].get_ref<Json::array_t&>().resize(kMostPeersKept);
    fields["more_peers"] = request.peers.size() - kMostPeersKept;
  }
  fields.erase("layers");
  fields.update({{"time", audit::FormatTime(absl::Now())}, {"event", event}, {"pid", caller.pid}});
  sandbox.NoteChange(std::move(fields));
}

}  // namespace

absl::StatusOr<control::Changed> Change(Sandbox& sandbox, const control::ChangeRequest& request,
                                        const ucred& caller, absl::FunctionRef<bool()> confirm) {
  const bool is_apply = request.action == Action::kApply;
  Resources& resources = sandbox.resources();
  while (true) {
    ASSIGN_OR_RETURN(NextFiles next, NextFiles::Read(sandbox, request));
    const MutexLock lock(resources.changing);
    if (next.IsStale(sandbox)) continue;
    ChangePlan plan(is_apply ? ChangePlan::Views::kRebuilt : ChangePlan::Views::kKept);
    bool stays_observed = false;
    for (const std::shared_ptr<Member>& member : sandbox.Members()) {
      ASSIGN_OR_RETURN(PolicyFiles files, next.Of(*member));
      stays_observed |= member->start->scope.observed &&
                        (is_apply ? !files.layers.observes() : request.action == Action::kCut);
      RETURN_IF_ERROR(plan.Add(member, std::move(files)));
    }
    if (!request.dry_run) RETURN_IF_ERROR(plan.OpenLogs());
    if (!confirm()) return absl::CancelledError("its caller has given up");

    // So a site can learn from jobs that never end, and a log that this change ends is complete.
    if (is_apply && !request.dry_run) sandbox.Summarize(audit::Auditor::Stage::kRunning);
    const bool drained = request.dry_run || Commit(resources, plan, caller);
    const Config& config = plan.StepOf(sandbox.base()->id).after->config;
    control::Changed changed = {.generation = sandbox.policy().generation,
                                .changed_files = ChangedFiles(plan),
                                .is_cut = policy::IsCut(config.layers())};
    if (is_apply) changed.warnings = config.warnings;
    if (is_apply && !request.own && !config.files.own.path.empty() && !config.scope.learning)
      changed.unread_files = {config.files.own.path};
    // Lifting a cut ends nothing, not even what `apply --keep` has left running.
    Sweep sweep = request.action == Action::kUncut
                      ? Sweep()
                      : SweepAfter(sandbox, request, plan, next.peers(), changed.warnings);
    if (is_apply) AddOldPaths(resources, plan, changed);
    if (stays_observed) {
      sweep.not_taken_back.insert(
          "it began under observation, so what it does from now on is only logged; start it again "
          "to have this enforced");
    }
    if (!drained && request.action != Action::kUncut) {
      sweep.not_taken_back.insert(
          "a command that the earlier policy allowed is stuck in the broker, and may "
          "yet take effect; see dmesg, and try again");
    }
    if (!request.dry_run) RecordChange(sandbox, request, caller, sweep);
    changed.refused = std::move(sweep.refused);
    changed.not_taken_back.assign(sweep.not_taken_back.begin(), sweep.not_taken_back.end());
    return changed;
  }
}

}  // namespace rdmashim::broker
