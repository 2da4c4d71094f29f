// What `why` needs of a sandbox's past: the connections that have ended, the processes that have
// exited, and the commands that have failed. It is bounded, and has no thread or timer.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "broker/rdma/objects/qp.h"
#include "control/snapshot.h"

namespace rdmashim::broker {

// With no state, which only /proc has.
control::Snapshot::Process ProcessOf(const Owner& owner);
// As it is commanded, and as it was last seen.
control::Snapshot::Qp SnapshotOf(const Qp& qp);

// Thread-safe.
class History {
 public:
  static constexpr size_t kMostEnded = 4096;
  static constexpr size_t kMostFailures = 64;

  using ProcessId = std::pair<pid_t, int64_t>;  // and when it began
  using PortId = std::pair<std::string, unsigned>;

  struct Ended {
    ProcessId process;
    std::shared_ptr<const Source> source;
    std::optional<verbs::Path> path;  // none if it was closed before it was connected
    control::Snapshot::Qp qp;
  };

  struct Past {
    std::map<ProcessId, control::Snapshot::Process> processes;  // those that the rest names
    std::deque<Ended> ended;
    std::deque<control::Snapshot::Failure> failures;
    std::map<PortId, control::Counters> first_counters;
    bool has_forgotten = false;
  };

  // For a QP that is being connected.
  std::shared_ptr<const Source> SourceOf(const host::RdmaDevice& device, const verbs::Path& path);
  // If it begins a new step, what a port has counted so far is no evidence against later
  // connections.
  void NoteOnlyContext();
  void NoteUse() { has_used_rdma_ = true; }
  [[nodiscard]] bool has_used_rdma() const { return has_used_rdma_; }
  void NoteEnded(const Qp& qp, const host::RdmaDevice& device, control::Ending ending);
  void NoteExit(const Owner& owner, std::optional<int> wait_status);
  // Writes the audit record too. Returns false if that process has had the like before.
  bool NoteFailure(const Owner& owner, const std::string& device, const control::Fault& fault);

  bool HasHadProcesses();
  std::deque<control::Snapshot::Failure> Failures();
  Past Copy();

 private:
  ProcessId Remember(const Owner& owner) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> has_used_rdma_ = false;
  Mutex<LockRank::kHistory> mutex_;
  Past past_ ABSL_GUARDED_BY(mutex_);
  std::map<std::tuple<uint64_t, uint8_t, int>, std::shared_ptr<const Source>> sources_
      ABSL_GUARDED_BY(mutex_);  // by the device's inode, the port and the GID index
};

}  // namespace rdmashim::broker
