// A job's snapshots, with the two ends of each connection joined.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "control/snapshot.h"

namespace rdmashim::diagnose {

using control::Cause;
using control::Snapshot;

struct Witness {
  std::string node;
  std::string sandbox;
  Snapshot now;
  // All of a job's were taken before any of its `now` was asked for.
  std::optional<Snapshot> before{};
  int64_t skew_ms = 0;  // how far its clock is known to be ahead
  std::string job{};    // tells the jobs apart, where a selection may cover several
};

// A job's name may be used again. This drops those that had ended before any that runs had NICs.
void DropEarlierRuns(std::vector<Witness>& witnesses);

struct Process {
  [[nodiscard]] bool HasExited() const { return now.state == control::ProcessState::kExited; }
  [[nodiscard]] bool HasRun() const;  // between the two snapshots
  // "rank 2", or else its program's name.
  [[nodiscard]] std::string Name() const;
  // "rank 2 (node2, pid 9021)".
  [[nodiscard]] std::string Title() const;
  // "was killed by signal 9 with its QPs open".
  [[nodiscard]] std::string Exit() const;

  const Witness& witness;
  const Snapshot::Process& now;
  const Snapshot::Process* before = nullptr;
  bool is_current = true;  // it is not left from an earlier step of the job
  bool has_ends = false;
  bool has_left_qps_open = false;
  std::optional<int64_t> last_connect_ms{};
};

struct Tally {
  control::Counters total{};
  control::Counters rise{};  // between the two snapshots
};

struct Port {
  // "rxe0 on node2".
  [[nodiscard]] std::string Title() const;

  const Witness& witness;
  const Snapshot::Port& now;
  Tally tally{};
  uint32_t device = 0;  // its number in the job
};

struct End {
  [[nodiscard]] bool IsOpen() const { return qp.ending == control::Ending::kNone; }
  [[nodiscard]] bool IsPaired() const { return far != nullptr && far->far == this; }
  [[nodiscard]] bool HasMoved() const;
  // By a clock that all the job's nodes share.
  [[nodiscard]] std::optional<int64_t> EndedAt() const;

  Process* process;
  const Port* port;
  const Snapshot::Path* path;  // null if it is yet to be connected
  const Snapshot::Qp& qp;
  const Snapshot::Qp* before = nullptr;
  const Tally* tally = &port->tally;  // its process's own on that port, if there is one

  const End* far = nullptr;     // the QP that it is aimed at
  const End* suitor = nullptr;  // another, which is aimed at this one and has no answer
  bool is_within_job = false;   // its peer's address is of a sandbox that has listed all its QPs
};

// It points into the witnesses.
struct Job {
  explicit Job(const std::vector<Witness>& witnesses);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  struct Failure {
    const Process* process;
    const Snapshot::Failure& failure;
  };

  struct Count {
    const Process* process;  // null if it is the whole port's
    const Port* port;
    Tally tally;
  };

  const std::vector<Witness>& witnesses;
  std::deque<Process> processes;
  std::deque<Port> ports;
  std::vector<End> ends;     // of the current processes
  std::deque<Count> counts;  // likewise
  std::vector<Failure> failures;
};

}  // namespace rdmashim::diagnose
