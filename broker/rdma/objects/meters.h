// A sandbox's bytes and retransmissions, by the kernel's counters. They are read only when somebody
// asks, and just before the kernel would lose them.
//
// Root can have the kernel bind QPs to counter sets, and a set goes with its last QP. A driver that
// has no sets may count for a whole port.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "broker/peers/local_qps.h"
#include "broker/rdma/objects/qp.h"
#include "control/counters.h"

namespace rdmashim::broker {

control::Counters ReadCounters(const host::Port& port);

// Thread-safe.
class Meters {
 public:
  struct Reading {
    control::Meter meter;
    std::optional<control::Snapshot::Process> process{};
    bool is_open = false;  // it may yet rise
  };

  explicit Meters(LocalQps& local_qps) : local_qps_(local_qps) {}

  // Before the sandbox's first traffic there.
  void Watch(const host::RdmaDevice& device, verbs::Counting counting);

  // For the QPs of a device that has counter sets, from their first modify_qp.
  void NoteQp(const host::RdmaDevice& device, const Qp& qp);
  void BeforeDestroy(const host::RdmaDevice& device, uint32_t number);
  void ReadSets(const host::RdmaDevice& device);  // as before a context is closed
  void Forget(const host::RdmaDevice& device, uint32_t number);

  // One for each process and port that has had a counter set, or else for each port.
  std::vector<Reading> Read();
  // Returns for how long the count is known to have been this.
  absl::Duration NoteSeen(uint64_t received_bytes, absl::Time now);

 private:
  using Id = std::pair<uint64_t, uint32_t>;  // a device's inode, and a QP's or a set's number
  // By the process's start and its pid, the device and the port.
  using Readings = std::map<std::tuple<int64_t, pid_t, std::string, uint32_t>, Reading>;

  struct Device {
    host::RdmaDevice device;
    verbs::Counting counting;
    std::map<unsigned, control::Counters> first{};  // of each port
    bool has_new_qps = false;                       // since its sets were read
  };
  struct CountedQp {
    std::shared_ptr<const Owner> owner;
    std::optional<uint32_t> set{};
  };
  struct Set {
    Reading reading{};
    size_t qps = 0;
  };

  bool IsOwn(const host::RdmaDevice& device, uint32_t index, const tenancy::CounterSet& set);
  void Take(const host::RdmaDevice& device, const tenancy::CounterSet& set);
  void Unbind(uint64_t inode, CountedQp& qp) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static void Add(Readings& readings, const Reading& more);

  LocalQps& local_qps_;
  Mutex<LockRank::kReadingSets> reading_;
  Mutex<LockRank::kMeters> mutex_;
  std::map<uint64_t, Device> devices_ ABSL_GUARDED_BY(mutex_);  // by inode
  std::map<Id, CountedQp> qps_ ABSL_GUARDED_BY(mutex_);
  std::map<Id, Set> sets_ ABSL_GUARDED_BY(mutex_);
  Readings gone_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> seen_bytes_ ABSL_GUARDED_BY(mutex_);
  absl::Time still_since_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
