// Delivers audit records in order. Each arrives or is counted as lost, and no command waits for a
// slow reader.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "audit/destination.h"
#include "policy/policy.h"

namespace rdmashim::audit {

// Thread-safe.
class AuditLog : public std::enable_shared_from_this<AuditLog> {
 public:
  static constexpr size_t kMostQueuedBytes = size_t{8} << 20;
  // Makes the record that marks a gap of so many.
  using MakeGap = std::function<std::string(uint64_t lost)>;

  AuditLog(Destination destination, MakeGap make_gap)
      : destination_(std::move(destination)), make_gap_(std::move(make_gap)) {}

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

  // These need the mutex.
  void Submit(Entry entry);
  void MarkGap();
  void Settle(const Entry& entry, int error);

  void SendQueued();

  Destination destination_;  // the queue's thread has it while the queue is not empty
  const MakeGap make_gap_;

  std::mutex mutex_;
  std::condition_variable sent_;
  std::deque<Entry> queue_;
  size_t queued_bytes_ = 0;
  uint64_t lost_ = 0;
  uint64_t unmarked_ = 0;  // of those, how many no gap record stands for
  std::string notice_;
};

// None if the policy names no file.
absl::StatusOr<std::optional<Destination>> OpenAuditLog(const policy::Policy& policy);

}  // namespace rdmashim::audit
