#include "cli/why.h"

#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "audit/reader.h"
#include "base/failure.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "cli/logs.h"
#include "diagnose/diagnose.h"
#include "diagnose/records.h"

namespace rdmashim::cli {
namespace {

using diagnose::Witness;

Json FindingJson(const diagnose::Finding& finding) {
  const std::optional<control::Snapshot::Process>& process = finding.process;
  return {{"cause", control::NameOf(finding.fault.cause)},
          {"node", finding.node},
          {"sandbox", finding.sandbox},
          {"pid", process ? Json(process->pid) : Json()},
          {"program", process ? Json(process->program) : Json()},
          {"rank", process && process->rank ? Json(*process->rank) : Json()},
          {"device", finding.device.empty() ? Json() : Json(finding.device)},
          {"qps", finding.connections},
          {"evidence", finding.fault.evidence},
          {"remedy", finding.fault.remedy}};
}

void PrintDiagnosis(const diagnose::Diagnosis& diagnosis) {
  constexpr size_t kMostShown = 4;
  const std::span findings(diagnosis.findings);
  if (findings.empty()) std::cout << "No fault was found.\n";
  for (const diagnose::Finding& one : findings.first(std::min(findings.size(), kMostShown))) {
    std::cout << control::NameOf(one.fault.cause) << ": " << Printable(one.fault.evidence) << ".";
    if (one.connections > 1) std::cout << " " << one.connections << " QPs show this.";
    std::cout << "\n  Remedy: " << Printable(one.fault.remedy) << ".\n";
  }
  if (findings.size() > kMostShown)
    std::cout << "--json lists all " << findings.size() << " findings.\n";
  for (const std::string& note : diagnosis.notes) std::cout << Printable(note) << "\n";
}

// `gaps` has the report's fields on what could not be looked at.
int Conclude(const std::vector<Witness>& witnesses, const Json& gaps, bool is_whole,
             Output output) {
  const diagnose::Diagnosis diagnosis = diagnose::Diagnose(witnesses);
  if (output == Output::kJson) {
    Json report = {{"version", 1}, {"findings", Json::array()}, {"notes", diagnosis.notes}};
    for (const diagnose::Finding& one : diagnosis.findings)
      report["findings"].push_back(FindingJson(one));
    report.update(gaps);
    std::cout << Dump(report) << "\n";
  } else if (!witnesses.empty()) {
    PrintDiagnosis(diagnosis);
  }
  if (!diagnosis.findings.empty()) return 1;
  return is_whole ? 0 : kFailureStatus;
}

// The selector that would name a record's job.
std::string JobOf(const audit::Record& record) {
  using audit::Record;
  if (!record[Record::kJob].empty()) return "job:" + record[Record::kJob];
  return record[Record::kNamespace].empty() ? "" : "namespace:" + record[Record::kNamespace];
}

bool Covers(const std::string& selector, const audit::Record& record) {
  using audit::Record;
  return selector == JobOf(record) || record[Record::kSandbox].starts_with(selector) ||
         selector == absl::StrCat("pod:", record[Record::kNamespace], "/", record[Record::kPod]);
}

}  // namespace

int Why(const Asker& ask, const std::string& selector, Output output) {
  // Longer than any pause of a sender that has been told that its peer is not ready.
  constexpr absl::Duration kInterval = absl::Seconds(1);
  absl::StatusOr<Answers> before = ask(selector, control::SnapshotRequest());
  if (!before.ok()) return Fail(before.status());
  std::map<std::pair<std::string, std::string>, control::Snapshot> earlier;
  for (control::Reply& reply : before->replies) {
    if (reply.answer.ok())
      earlier[{NodeOf(reply.entry), reply.entry.sandbox}] =
          std::get<control::Snapshot>(*std::move(reply.answer));
  }
  const auto may_change = [](const auto& item) {
    const control::Snapshot& one = item.second;
    return !one.recalled_ms && !(one.ends.empty() && one.counts.empty());
  };
  if (std::ranges::any_of(earlier, may_change)) absl::SleepFor(kInterval);

  const int64_t asked_ms = absl::ToUnixMillis(absl::Now());
  absl::StatusOr<Answers> answers = ask(selector, control::SnapshotRequest());
  const int64_t answered_ms = std::max(asked_ms, absl::ToUnixMillis(absl::Now()));
  if (!answers.ok()) return Fail(answers.status());
  const bool is_whole = answers->ReportMissed() == 0;
  Json gaps = Json::object();
  answers->AddMissed(gaps);
  std::vector<Witness> witnesses;
  for (control::Reply& reply : answers->replies) {
    if (!reply.answer.ok()) continue;
    const std::string node = NodeOf(reply.entry);
    Witness& witness = witnesses.emplace_back(
        Witness{node, reply.entry.sandbox, std::get<control::Snapshot>(*std::move(reply.answer))});
    if (auto first = earlier.extract({node, witness.sandbox}))
      witness.before = std::move(first.mapped());
    if (node.empty()) witness.node = witness.now.host;
    const int64_t its_time = witness.now.recalled_ms.value_or(witness.now.taken_ms);
    witness.skew_ms = its_time - std::clamp(its_time, asked_ms, answered_ms);
    // Only the API server knows which of a namespace's pods are one job.
    if (selector.starts_with("namespace:")) witness.job = witness.sandbox;
    if (const Json job = reply.entry.owner.value("job", Json()); job.is_string()) witness.job = job;
  }
  diagnose::DropEarlierRuns(witnesses);
  return Conclude(witnesses, gaps, is_whole, output);
}

int WhyFrom(const std::vector<std::string>& logs, const std::optional<std::string>& selector,
            Output output) {
  diagnose::RecordedWitnesses recorded;
  std::set<std::string> jobs;
  bool has_any = false;
  const absl::StatusOr<audit::Reading> reading =
      audit::ReadLogs(logs, [&](const audit::Record& record) {
        if (selector && !Covers(*selector, record)) return true;
        has_any = true;
        const bool is_routine = record.IsSummary() || record[audit::Record::kVerdict] == "allowed";
        if (is_routine) return true;
        jobs.insert(JobOf(record));
        return recorded.Add(ParseShallow(record.json));
      });
  if (!reading.ok()) return Fail(reading.status());
  if (!has_any) {
    return Fail(
        selector ? Printable(absl::StrCat(
                       "the logs have no record of ", *selector,
                       "; name a job:N, namespace:NAME, pod:NAMESPACE/NAME or id that they have"))
                 : "the logs are empty; name those of the job's nodes");
  }
  jobs.erase("");
  if (jobs.size() > 1) {
    return Fail(Printable(absl::StrCat("the logs tell of ", jobs.size(),
                                       " jobs; name one before --from, such as ", *jobs.rbegin())));
  }
  const bool is_whole = WarnOfGaps(*reading);
  const std::vector<Witness> witnesses = std::move(recorded).Take();
  if (witnesses.empty() && output != Output::kJson)
    std::cout << "No fault was found. No command failed, and no connection ended badly.\n";
  return Conclude(witnesses, reading->ToJson(), is_whole, output);
}

}  // namespace rdmashim::cli
