#include "audit/auditor.h"

#include <sys/random.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

#include <algorithm>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/files.h"
#include "base/log.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

constexpr size_t kMostSeries = 1024;      // held in memory
constexpr size_t kMostRecent = 10;        // kept for `status`
constexpr uint64_t kMostKindsShown = 10;  // on stderr, for one process and rule
constexpr uint64_t kMostKindsLogged = 1000;

std::string HostName() {
  utsname names{};
  uname(&names);
  return names.nodename;
}

std::string Now() { return audit::FormatTime(absl::Now()); }

// Whether 10, 100, 1000... lies in (before, after].
bool PassesPowerOfTen(uint64_t before, uint64_t after) {
  return absl::StrCat(before).size() < absl::StrCat(after).size();
}

// The command with its arguments.
std::string Describe(const Event& event) {
  std::vector<std::string> shown;
  for (const auto& [name, value] : event.arguments.items()) {
    shown.push_back(
        absl::StrCat(name, "=", value.is_string() ? value.get<std::string>() : value.dump()));
  }
  return absl::StrCat(event.command, "(", absl::StrJoin(shown, ", "), ")");
}

}  // namespace

std::string NewSandboxId() {
  uint64_t id = static_cast<uint64_t>(getpid());
  std::ignore = getrandom(&id, 6, 0);
  return absl::StrFormat("%012x", id);
}

std::string FormatTime(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
}

Auditor::Auditor(std::string sandbox_id, const std::string& policy_hash,
                 std::optional<Destination> log, const policy::Policy& settings, const Json& owner,
                 std::shared_ptr<Auditor> base)
    : owner_(owner),
      base_(std::move(base)),
      header_({{"version", kFormatVersion},
               {"time", ""},
               {"host", HostName()},
               {"sandbox", std::move(sandbox_id)},
               {"policy", ""}}) {
  header_.update(owner);
  Change(policy_hash, std::move(log), settings);
}

void Auditor::Change(const std::string& policy_hash, std::optional<Destination> log,
                     const policy::Policy& settings) {
  const MutexLock lock(mutex_);
  // A refusal under the new policy is news, even if the old one made the same.
  FlushLocked();
  tallies_.clear();
  partial_ |= !log_ && !header_.value("policy", "").empty();
  header_["policy"] = policy_hash;
  record_all_ = settings.audit_all();
  records_flows_ = settings.audit_flows();
  if (std::exchange(log_name_, settings.audit_file()) == settings.audit_file()) return;
  summarized_.reset();
  if (log_) {
    log_->Drain({});  // its own thread sends the rest
    lost_earlier_ += std::exchange(log_, nullptr)->lost();
  }
  if (!log) return;
  const auto make_gap = [header = header_](uint64_t lost) {
    Json gap = header;
    gap["time"] = Now();
    gap["lost"] = lost;
    return Dump(gap);
  };
  log_ = std::make_shared<AuditLog>(*std::move(log), make_gap, has_notice_);
}

Json Auditor::BeginRecord(const Identity& who) const {
  Json record = header_;
  record["time"] = Now();
  record["pid"] = who.process;
  record["program"] = who.program;
  if (who.rank) record["rank"] = *who.rank;
  return record;
}

bool Auditor::RecordOther(const char* event, const Identity& who, const Json& fields) {
  MutexLock lock(mutex_);
  if (!log_) return false;
  Json record = BeginRecord(who);
  record["event"] = event;
  record.update(fields);
  log_->Write(Dump(record), 1);
  lock.unlock();
  // Print the notice now, as there may be no later command to carry it. A broker without a stderr
  // has to wait for one.
  static const bool kHasStderr = NodeNumber(STDERR_FILENO) != makedev(1, 3);
  if (const std::string notice = kHasStderr ? TakeNotice() : ""; !notice.empty())
    Log(LogLevel::kWarn, notice);
  return true;
}

bool Auditor::has_log() {
  const MutexLock lock(mutex_);
  return log_ != nullptr;
}

std::string Auditor::TakeNotice() {
  if (!*has_notice_) return {};
  const MutexLock lock(mutex_);
  *has_notice_ = false;
  return log_ ? log_->TakeNotice() : "";
}

Json Auditor::MakeRecord(const Event& event) const {
  Json record = BeginRecord(event.who);
  if (!event.device.empty()) record["device"] = event.device;
  record["command"] = event.command;
  record["arguments"] = event.arguments;
  record["verdict"] = kVerdicts[static_cast<size_t>(event.verdict)];
  if (event.verdict != policy::Outcome::kAllowed) {
    record["rule"] = policy::NameOf(event.cause.key);
    record["errno"] = event.cause.Error();
    record["reason"] = event.reason;
    if (!event.layer.empty()) record["layer"] = event.layer;
  }
  Json& needs = record["needs"] = Json::array();
  for (policy::Need need : event.needs) {
    need.job = IsAmongJobPeers(need, job_peers_);
    needs.push_back(NeedToJson(need));
  }
  record["count"] = event.count;
  return record;
}

void Auditor::Write(Series& series) {
  const uint64_t count = series.count - std::exchange(series.written, series.count);
  if (!log_ || count == 0) return;
  series.record["time"] = Now();
  series.record["count"] = count;
  log_->Write(Dump(series.record), count);
}

std::string Auditor::Record(const Event& event) {
  const bool allowed = event.verdict == policy::Outcome::kAllowed;
  if (allowed && !record_all_) return "";
  const MutexLock lock(mutex_);
  if (series_.size() >= kMostSeries) FlushLocked();

  // Refusals are alike if they have one cause, whatever their handles and buffers.
  const std::string rule = allowed ? "" : policy::NameOf(event.cause.key);
  const std::string group = absl::StrCat(event.who.process, " ", rule);
  std::string key = absl::StrCat(group, " ", event.verdict, " ", event.layer, " ", event.device,
                                 " ", allowed ? Describe(event) : event.command);
  Tally unused;
  Tally& tally = allowed ? unused : tallies_[group];
  if (tally.kinds < kMostKindsLogged) {
    absl::StrAppend(&key, " ", event.variant);
    for (const policy::Need& need : event.needs) {
      // Leave a limit's level out of the key, as it differs from one refusal to the next.
      if (allowed || !policy::RowOf(need.key).IsLimit()) {
        absl::StrAppend(&key, " ", policy::ValueOf(need));
      }
    }
  }
  const auto [found, fresh] = series_.try_emplace(key);
  Series& series = found->second;
  if (fresh) series.record = MakeRecord(event);
  series.count += event.count;
  if (fresh || PassesPowerOfTen(series.count - event.count, series.count)) Write(series);

  std::string message;
  if (!allowed) {
    refusals_[rule] += event.count;
    summary_.CountRefusals(event.cause.key, event.verdict, event.count);
    tally.count += event.count;
    if (fresh) {
      recent_.push_back(series.record);
      if (recent_.size() > kMostRecent) recent_.pop_front();
    }
    const bool shown = fresh && ++tally.kinds <= kMostKindsShown;
    if (shown || PassesPowerOfTen(tally.count - event.count, tally.count)) {
      message =
          absl::StrCat(event.verdict == policy::Outcome::kRefused ? "refused " : "would refuse ",
                       Describe(event), ": ", event.reason);
      if (!shown) absl::StrAppend(&message, " (", tally.count, " such refusals so far)");
    }
  }
  if (const std::string notice = log_ ? log_->TakeNotice() : ""; !notice.empty()) {
    absl::StrAppend(&message, message.empty() ? "" : "\nrdmashim: ", notice);
  }

  return message;
}

void Auditor::FlushLocked() {
  for (auto& [key, series] : series_) Write(series);
  series_.clear();
  // A job that starts processes without end must not grow the broker.
  if (tallies_.size() >= kMostSeries) tallies_.clear();
}

void Auditor::Flush() {
  MutexLock lock(mutex_);
  FlushLocked();
  const std::shared_ptr<AuditLog> log = log_;
  lock.unlock();
  constexpr std::chrono::seconds kPatience(10);
  if (const uint64_t missing = log ? log->Drain(kPatience) : 0; missing != 0) {
    Log(LogLevel::kWarn, absl::StrCat("the audit log lacks ", missing,
                                      " records, and could not be told so; check audit.file"));
  }
}

void Auditor::SetJobPeers(policy::Value peers) {
  const MutexLock lock(mutex_);
  job_peers_ = std::move(peers);
}

void Auditor::Learn(std::span<const policy::Need> needs) {
  if (needs.empty()) return;
  const MutexLock lock(mutex_);
  summary_.Add(needs, job_peers_);
}

void Auditor::Withdraw(const policy::Need& need) {
  const MutexLock lock(mutex_);
  summary_.Withdraw(need);
}

std::string Auditor::Learnt() {
  const MutexLock lock(mutex_);
  return summary_.Policy();
}

bool Auditor::TakeOver(const std::string& log_name, const Summary& summary, bool partial) {
  const MutexLock lock(mutex_);
  // Each container has a standard output of its own.
  if (log_name != log_name_ || Destination::IsInherited(log_name)) return false;
  summary_.Merge(summary);
  partial_ |= partial;
  return true;
}

void Auditor::Summarize(Stage stage, const Setting& setting) {
  MutexLock lock(mutex_);
  if (!log_ || summarized_ == std::pair(stage, summary_.changes())) return;
  FlushLocked();  // so that a summary is the last word
  const bool partial = partial_;
  const std::string log_name = log_name_;
  const std::shared_ptr<AuditLog> log = log_;
  Json head = header_;
  // A member begins afresh, as its job's next step may bring it back to life.
  Summary summary = base_ ? std::exchange(summary_, {}) : summary_;
  summarized_ = {stage, summary_.changes()};
  lock.unlock();

  if (base_ && base_->TakeOver(log_name, summary, partial)) return;
  head.update({{"time", Now()}, {"event", "summary"}, {"began", audit::FormatTime(began_)}});
  if (stage == Stage::kRunning) head["running"] = true;
  if (partial) head["partial"] = true;
  if (!setting.traffic.is_null()) head["traffic"] = setting.traffic;
  summary.Add(setting.unseen, {});
  for (std::string& part : summary.Parts(head, setting.accept)) log->Write(std::move(part), 1);
  if (!base_ || stage == Stage::kEnded) return;
  lock.lock();
  summary_.Merge(summary);
  summarized_.reset();
}

Json Auditor::EmptySummary() {
  return {
      {"refusals", Json::object()}, {"recent_refusals", Json::array()}, {"audit_records_lost", 0}};
}

void Auditor::AddSummaryTo(Json& summary) {
  const auto add = [](Json& counts, const std::string& key, uint64_t count) {
    counts[key] = counts.value(key, uint64_t{0}) + count;
  };
  const MutexLock lock(mutex_);
  for (const auto& [rule, count] : refusals_) add(summary["refusals"], rule, count);
  add(summary, "audit_records_lost", lost_earlier_ + (log_ ? log_->lost() : 0));
  auto& recent = summary["recent_refusals"].get_ref<Json::array_t&>();
  recent.insert(recent.end(), recent_.begin(), recent_.end());
  std::ranges::sort(recent, {}, [](const Json& record) { return record.value("time", ""); });
  recent.erase(recent.begin(), recent.end() - std::min<ssize_t>(std::ssize(recent), kMostRecent));
}

}  // namespace rdmashim::audit
