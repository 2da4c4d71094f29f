#include "broker/rdma/objects/history.h"

#include <algorithm>
#include <set>

#include "absl/time/clock.h"
#include "broker/rdma/objects/meters.h"
#include "diagnose/records.h"

namespace rdmashim::broker {

control::Snapshot::Process ProcessOf(const Owner& owner) {
  return {.pid = owner.identity.process,
          .program = owner.identity.program,
          .rank = owner.identity.rank,
          .began_ms = absl::ToUnixMillis(owner.began)};
}

control::Snapshot::Qp SnapshotOf(const Qp& qp) {
  control::Snapshot::Qp shown = {.number = qp.firmware_number.value_or(qp.number.value_or(0)),
                                 .peer_qp = qp.peer_qp.value_or(0),
                                 .is_reliable = (qp.settings.types & policy::kRc) != 0,
                                 .mtu = qp.mtu,
                                 .first_received = qp.first.received,
                                 .began_ms = absl::ToUnixMillis(qp.since)};
  if (qp.state >= verbs::QpState::kRts) shown.first_sent = qp.first.sent;
  if (!qp.last_look) return shown;
  shown.has_failed = qp.last_look->state == verbs::QpState::kError;
  if (const std::optional<SequenceNumbers>& numbers = qp.last_look->numbers) {
    if (shown.first_sent) shown.sent = numbers->sent;
    shown.received = numbers->received;
  }
  return shown;
}

std::shared_ptr<const Source> History::SourceOf(const host::RdmaDevice& device,
                                                const verbs::Path& path) {
  constexpr absl::Duration kLongestKept = absl::Seconds(1);
  const MutexLock lock(mutex_);
  std::shared_ptr<const Source>& source =
      sources_[{device.inode, path.port, path.is_global ? path.sgid_index : -1}];
  const absl::Time now = absl::Now();
  if (source && absl::AbsDuration(now - source->read_at) < kLongestKept) return source;
  if (const PortId id(device.name, path.port); !past_.first_counters.contains(id))
    past_.first_counters[id] = ReadCounters(host::Port(device, path.port));
  return source = std::make_shared<const Source>(device, path);
}

void History::NoteOnlyContext() {
  const MutexLock lock(mutex_);
  // A process that opens its device again may need the evidence on its earlier connections.
  const auto runs = [](const auto& item) { return !item.second.exited_ms; };
  if (std::ranges::any_of(past_.processes, runs)) return;
  past_.first_counters.clear();
  sources_.clear();
}

History::ProcessId History::Remember(const Owner& owner) {
  const ProcessId id(owner.identity.process, absl::ToUnixMillis(owner.began));
  if (past_.processes.contains(id)) return id;
  if (past_.processes.size() >= 2 * (kMostEnded + kMostFailures)) {
    std::set<ProcessId> named;
    for (const Ended& one : past_.ended) named.insert(one.process);
    for (const auto& one : past_.failures) named.emplace(one.process.pid, one.process.began_ms);
    std::erase_if(past_.processes, [&](const auto& item) { return !named.contains(item.first); });
  }
  past_.processes.emplace(id, ProcessOf(owner));
  return id;
}

void History::NoteEnded(const Qp& qp, const host::RdmaDevice& device, control::Ending ending) {
  const bool has_waited_in_vain = qp.AwaitsPeer() && ending == control::Ending::kClosed;
  if (!has_waited_in_vain && !qp.IsConnected()) return;
  Ended ended = {{}, qp.source, qp.settings.path, SnapshotOf(qp)};
  if (has_waited_in_vain) {
    ended.source = SourceOf(device, {.port = 1});
    ended.path.reset();
  }
  ended.qp.ending = ending;
  // A context may take seconds to go after its process has.
  const bool has_exited = ending == control::Ending::kClosed && qp.last_look;
  ended.qp.ended_ms = absl::ToUnixMillis(has_exited ? qp.last_look->time : absl::Now());
  const MutexLock lock(mutex_);
  ended.process = Remember(*qp.owner);
  if (past_.ended.size() == kMostEnded) {
    past_.has_forgotten = true;
    // A job that takes all down after one has failed must not push that one out.
    const auto half = past_.ended.begin() + kMostEnded / 2;
    const auto sound = std::find_if(past_.ended.begin(), half,
                                    [](const Ended& one) { return !one.qp.has_failed; });
    past_.ended.erase(sound);
  }
  past_.ended.push_back(std::move(ended));
}

void History::NoteExit(const Owner& owner, std::optional<int> wait_status) {
  const MutexLock lock(mutex_);
  control::Snapshot::Process& process = past_.processes.at(Remember(owner));
  if (process.exited_ms) return;
  process.exited_ms = absl::ToUnixMillis(absl::Now());
  process.wait_status = wait_status;
}

bool History::NoteFailure(const Owner& owner, const std::string& device,
                          const control::Fault& fault) {
  // A program that fails in ever new ways must flood neither its stderr nor the log.
  constexpr int kMostOfACause = 4;
  const control::Snapshot::Failure failure = {ProcessOf(owner), device,
                                              absl::ToUnixMillis(absl::Now()), fault};
  MutexLock lock(mutex_);
  Remember(owner);
  int alike = 0;
  for (control::Snapshot::Failure& one : past_.failures) {
    if (one.process.pid != failure.process.pid ||
        one.process.began_ms != failure.process.began_ms || one.fault.cause != fault.cause)
      continue;
    if (++alike < kMostOfACause && one.fault.remedy != fault.remedy) continue;
    one.failed_ms = failure.failed_ms;
    return false;
  }
  if (past_.failures.size() == kMostFailures) past_.failures.pop_front();
  past_.failures.push_back(failure);
  lock.unlock();
  owner.auditor->RecordOther(diagnose::kFailureEvent, owner.identity, diagnose::FieldsOf(failure));
  return true;
}

bool History::HasHadProcesses() {
  const MutexLock lock(mutex_);
  return !past_.processes.empty();
}

std::deque<control::Snapshot::Failure> History::Failures() {
  const MutexLock lock(mutex_);
  return past_.failures;
}

History::Past History::Copy() {
  const MutexLock lock(mutex_);
  return past_;
}

}  // namespace rdmashim::broker
