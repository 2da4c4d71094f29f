// Delivers audit records in order. Each arrives or is counted as lost, and no command waits for a
// slow reader.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "audit/destination.h"
#include "base/mutex.h"
#include "policy/policy.h"

namespace rdmashim::audit {

// Thread-safe.
class AuditLog : public std::enable_shared_from_this<AuditLog> {
 public:
  static constexpr size_t kMostQueuedBytes = size_t{8} << 20;
  // Makes the record that marks a gap of so many.
  using MakeGap = std::function<std::string(uint64_t lost)>;
  using Flag = std::shared_ptr<std::atomic<bool>>;

  // Sets `has_notice`, if any, when TakeNotice has a line to return.
  AuditLog(Destination destination, MakeGap make_gap, Flag has_notice = nullptr)
      : destination_(std::move(destination)),
        make_gap_(std::move(make_gap)),
        has_notice_(std::move(has_notice)) {}

  // The record stands for `count` commands.
  void Write(std::string record, uint64_t count);

  // Marks any gap, and waits until the queue is empty or its reader has taken nothing for so long.
  // Returns how many commands the log then neither has nor counts.
  uint64_t Drain(std::chrono::milliseconds patience);

  uint64_t lost();
  // A line for stderr if the first record has been lost since the last call. A disk that is nearly
  // full has one gap after another, and those get no line each.
  std::string TakeNotice();

 private:
  struct Entry {
    std::string text;
    uint64_t count;
    bool is_gap;
  };

  void Submit(Entry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkGap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle(const Entry& entry, int error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void SendQueued();

  Destination destination_;  // only the queue's thread uses it while the queue is not empty
  const MakeGap make_gap_;
  const Flag has_notice_;

  Mutex<LockRank::kAuditLog> mutex_;
  CondVar sent_;
  std::deque<Entry> queue_ ABSL_GUARDED_BY(mutex_);
  size_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t lost_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t unmarked_ ABSL_GUARDED_BY(mutex_) = 0;  // of those, how many no gap record stands for
  std::string notice_ ABSL_GUARDED_BY(mutex_);
};

// Opens audit.file. Returns nothing if the policy names no file.
absl::StatusOr<std::optional<Destination>> OpenAuditLog(const policy::Policy& policy);

}  // namespace rdmashim::audit
