#include "broker/rdma/objects/qp_tables.h"

#include "absl/time/clock.h"
#include "base/threads.h"
#include "broker/rdma/objects/describe.h"
#include "broker/rdma/objects/look.h"

namespace rdmashim::broker {

std::optional<Qp> QpTable::Find(uint32_t handle) {
  const MutexLock lock(mutex_);
  const auto found = qps_.find(handle);
  return found == qps_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::pair<uint32_t, Qp>> QpTable::All() {
  const MutexLock lock(mutex_);
  return {qps_.begin(), qps_.end()};
}

std::vector<uint32_t> QpTable::Where(absl::FunctionRef<bool(const Qp&)> test) {
  const MutexLock lock(mutex_);
  std::vector<uint32_t> handles;
  for (const auto& [handle, qp] : qps_) {
    if (test(qp)) handles.push_back(handle);
  }
  return handles;
}

Advances::Tickets QpTable::Advance(Advances& advances, uint32_t handle, const control::Aim& aim) {
  Advances::Tickets tickets;
  const MutexLock lock(mutex_);
  size_t left = window_.After(handle, aim);
  if (left == 0) return tickets;
  const int64_t id = tenancy::BootNanoseconds();
  for (auto next = qps_.upper_bound(handle); next != qps_.end() && left-- != 0; ++next) {
    Qp& qp = next->second;
    // The kernel cannot vouch for a QP that has no port yet.
    const bool can_be_proven = qp.firmware_number || qp.state == verbs::QpState::kInit;
    if (!qp.AwaitsPeer() || !can_be_proven || (qp.ticket && qp.ticket->aim.HasAddressesOf(aim)))
      continue;
    qp.ticket = std::make_shared<Advances::Ticket>(
        advances, aim, id, qp.firmware_number ? *qp.firmware_number : *qp.number,
        qp.firmware_number.has_value());
    tickets.push_back(qp.ticket);
  }
  return tickets;
}

bool QpTable::IsKnownDevx(uint32_t handle) {
  const MutexLock lock(mutex_);
  return known_devx_.contains(handle);
}

void QpTable::SetKnownDevx(uint32_t handle, bool known) {
  const MutexLock lock(mutex_);
  if (known) {
    known_devx_.insert(handle);
  } else {
    known_devx_.erase(handle);
  }
}

void QpTable::End(const Qp& qp, control::Ending ending) const {
  history_.NoteEnded(qp, device_, ending);
  if (qp.IsConnected() && qp.owner->auditor->records_flows())
    RecordEnd(*qp.owner, QpDescriber(device_).Describe(qp), qp.since, control::NameOf(ending));
}

void QpTable::TakeLastLook(const Uverbs& file, uint32_t handle) {
  // A context with very many QPs must not be slow to go.
  constexpr absl::Duration kBudget = absl::Milliseconds(250);
  MutexLock lock(mutex_);
  auto found = qps_.find(handle);
  if (found == qps_.end() || !found->second.IsConnected() || spent_looking_ > kBudget) return;
  const std::optional<uint32_t> firmware_number = found->second.firmware_number;
  lock.unlock();
  const absl::Time before = absl::Now();
  Look look;
  if (LookAtQp(file, handle, firmware_number, vendor_.live_psns, look) != 0) return;
  lock.lock();
  spent_looking_ += look.time - before;
  found = qps_.find(handle);
  if (found != qps_.end()) found->second.last_look = look;
}

void QpTable::SaveCounters(uint32_t handle) {
  MutexLock lock(mutex_);
  const auto found = qps_.find(handle);
  if (found == qps_.end() || !MayHaveCounters(found->second)) return;
  const uint32_t number = *found->second.number;
  lock.unlock();
  meters_.BeforeDestroy(device_, number);
}

void QpTable::Put(uint32_t handle, Qp qp, control::Ending ending) {
  const MutexLock lock(mutex_);
  const auto [found, fresh] = qps_.try_emplace(handle);
  if (fresh) ++total_;
  Qp& known = found->second;
  if (!qp.number && !qp.type_is_certain)
    std::tie(qp.number, qp.type) = std::tie(known.number, known.type);
  const bool same =
      known.IsConnected() && qp.IsConnected() && known.settings.path == qp.settings.path;
  if (!same) End(known, ending);
  known = std::move(qp);
  known.last_look.reset();
  if (MayHaveCounters(known)) meters_.NoteQp(device_, known);
  if (known.IsLive()) history_.NoteUse();
  if (same || !known.IsConnected()) return;
  known.since = absl::Now();
  known.source = history_.SourceOf(device_, *known.settings.path);
  spent_looking_ = {};
  if (known.owner->auditor->records_flows()) {
    RecordBegin(*known.owner, QpDescriber(device_).Describe(known));
  }
}

void QpTable::Erase(uint32_t handle) {
  const MutexLock lock(mutex_);
  const auto erased = qps_.extract(handle);
  if (!erased) return;
  --total_;
  End(erased.mapped(), control::Ending::kDestroyed);
  if (MayHaveCounters(erased.mapped())) meters_.Forget(device_, *erased.mapped().number);
}

void QpTable::NoteNew(uint32_t handle, const Qp& made) {
  // The program can make these up, and must not grow the broker without end.
  constexpr size_t kMost = size_t{1} << 18;
  const MutexLock lock(mutex_);
  if (total_ >= kMost) return;
  const auto [found, fresh] = qps_.try_emplace(handle, made);
  if (fresh) ++total_;
  Qp& known = found->second;
  if (known.IsLive() || known.type_is_certain) return;
  if (MayHaveCounters(known) && known.number != made.number) meters_.Forget(device_, *known.number);
  std::tie(known.number, known.type) = std::tie(made.number, made.type);
}

absl::Duration QpTable::NoteSeen(uint32_t handle, SequenceNumbers numbers, absl::Time now) {
  const MutexLock lock(mutex_);
  const auto found = qps_.find(handle);
  if (found == qps_.end()) return absl::ZeroDuration();
  Qp& qp = found->second;
  if (std::exchange(qp.latest, numbers) != numbers) qp.still_since = now;
  return now - qp.still_since;
}

void QpTable::RecordEnds(bool forget) {
  const MutexLock lock(mutex_);
  for (const auto& [handle, qp] : qps_) End(qp, control::Ending::kClosed);
  if (!forget) return;
  for (const auto& [handle, qp] : qps_) {
    if (MayHaveCounters(qp)) meters_.Forget(device_, *qp.number);
  }
  total_ -= qps_.size();
  qps_.clear();
}

std::shared_ptr<QpTable> QpTables::Of(const SharedFd& channel, const host::RdmaDevice& device,
                                      const verbs::Vendor& vendor) {
  const MutexLock lock(mutex_);
  if (const auto known = tables_.find(channel->get()); known != tables_.end()) return known->second;
  if (tables_.empty()) history_.NoteOnlyContext();
  meters_.Watch(device, vendor.counting);
  const auto table = std::make_shared<QpTable>(channel, device, vendor, total_, history_, meters_);
  const auto end = [this, table] {
    table->RecordEnds(true);
    context_gone_();
    const MutexLock ended(mutex_);
    tables_.erase(table->channel()->get());
  };
  // End the table on another thread than the loop's, as the log may be slow.
  const auto gone = [end] {
    if (!StartDetached(end)) end();
  };
  if (loop_.Once(channel->get(), 0, gone) == 0) return nullptr;
  return tables_[channel->get()] = table;
}

std::vector<std::shared_ptr<QpTable>> QpTables::All() {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<QpTable>> all;
  all.reserve(tables_.size());
  for (const auto& [channel, table] : tables_) all.push_back(table);
  return all;
}

}  // namespace rdmashim::broker
