// A context's own word that nothing about its device's ports has changed.
#pragma once

#include <atomic>
#include <vector>

#include "base/mutex.h"
#include "broker/rdma/uverbs/uverbs.h"
#include "host/port.h"

namespace rdmashim::broker {

// Thread-safe.
class PortEvents {
 public:
  explicit PortEvents(Uverbs file) : file_(file) {}

  // A context's first async event file gets the events of its queues, and so must be the program's.
  void AwaitProgramsFile(bool awaits) { awaits_programs_file_ = awaits; }

  // A file that becomes readable at the next event of any port. Empty if there can be none.
  [[nodiscard]] UniqueFd NewFile() const;

  // As host::Port::HasLid, which takes a firmware command. A yes stands until the next event.
  bool HasLid(const host::Port& port, uint16_t lid);

 private:
  const Uverbs file_;
  std::atomic<bool> awaits_programs_file_ = false;
  Mutex<LockRank::kDeviceCache> mutex_;
  SharedFd events_ ABSL_GUARDED_BY(mutex_);  // older than each of `lids_`
  std::vector<std::pair<unsigned, uint16_t>> lids_ ABSL_GUARDED_BY(mutex_);  // with their ports
};

}  // namespace rdmashim::broker
