#include "audit/log.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/threads.h"

namespace rdmashim::audit {

void AuditLog::Settle(const Entry& entry, int error) {
  if (error == 0) return;
  if (lost_ == 0 && !entry.is_gap) {
    notice_ = absl::StrCat("cannot write the audit log ", destination_.name(), ": ",
                           error == ENOBUFS ? "its reader is too slow" : strerror(error),
                           "; the job goes on, and records are lost until there is room",
                           LimitRemedy(error));
    if (has_notice_) *has_notice_ = true;
  }
  unmarked_ += entry.count;
  if (!entry.is_gap) lost_ += entry.count;
}

void AuditLog::Submit(Entry entry) {
  int error = queue_.empty() ? destination_.TrySend(entry.text) : EAGAIN;
  if (error == EAGAIN && queued_bytes_ + entry.text.size() > kMostQueuedBytes) error = ENOBUFS;
  const auto send = [self = shared_from_this()] { self->SendQueued(); };
  if (error != EAGAIN || (queue_.empty() && !StartDetached(send))) {
    return Settle(entry, error);
  }
  queued_bytes_ += entry.text.size();
  queue_.push_back(std::move(entry));
}

void AuditLog::MarkGap() {
  const uint64_t count = std::exchange(unmarked_, 0);
  if (count != 0) Submit({make_gap_(count), count, true});
}

void AuditLog::SendQueued() {
  MutexLock lock(mutex_);
  while (!queue_.empty()) {
    const Entry& entry = queue_.front();  // adding to a deque moves no element
    lock.unlock();
    const int error = destination_.Send(entry.text);
    lock.lock();
    if (error == EAGAIN) continue;
    Settle(entry, error);
    // Mark a gap before the queue becomes empty, so that Submit starts no second thread.
    if (error == 0 && queue_.size() == 1) MarkGap();
    queued_bytes_ -= entry.text.size();
    queue_.pop_front();
    sent_.NotifyAll();
  }
}

void AuditLog::Write(std::string record, uint64_t count) {
  const MutexLock lock(mutex_);
  // A gap's record is short, and would take each little room that comes free in a full queue.
  if (queued_bytes_ < kMostQueuedBytes / 2) MarkGap();
  Submit({std::move(record), count, false});
}

uint64_t AuditLog::Drain(std::chrono::milliseconds patience) {
  const MutexLock lock(mutex_);
  MarkGap();
  while (!queue_.empty() && sent_.WaitFor(mutex_, patience) == std::cv_status::no_timeout) {
  }
  uint64_t missing = unmarked_;
  for (const Entry& entry : queue_) missing += entry.count;
  return missing;
}

uint64_t AuditLog::lost() {
  const MutexLock lock(mutex_);
  return lost_;
}

std::string AuditLog::TakeNotice() {
  const MutexLock lock(mutex_);
  return std::exchange(notice_, "");
}

absl::StatusOr<std::optional<Destination>> OpenAuditLog(const policy::Policy& policy) {
  if (policy.audit_file().empty()) return std::optional<Destination>();
  absl::StatusOr<Destination> log = Destination::Open(policy.audit_file());
  if (!log.ok()) return log.status();
  return std::optional(*std::move(log));
}

}  // namespace rdmashim::audit
