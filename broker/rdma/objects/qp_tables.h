// The sandbox's QPs, in a table for each context. Flow records are written as the tables change.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/event_loop.h"
#include "base/keyed_mutex.h"
#include "base/mutex.h"
#include "broker/rdma/ledger/contexts.h"
#include "broker/rdma/objects/history.h"
#include "broker/rdma/objects/meters.h"
#include "broker/rdma/objects/qp.h"
#include "host/rdma_devices.h"

namespace rdmashim::broker {

// Thread-safe.
class QpTable final : public Peers::Siblings {
 public:
  // `total` counts the QPs of all the sandbox's tables.
  QpTable(SharedFd channel, host::RdmaDevice device, const verbs::Vendor& vendor,
          std::atomic<size_t>& total, History& history, Meters& meters)
      : channel_(std::move(channel)),
        device_(std::move(device)),
        vendor_(vendor),
        total_(total),
        history_(history),
        meters_(meters) {}

  [[nodiscard]] const SharedFd& channel() const { return channel_; }  // as in LiveContext
  [[nodiscard]] const host::RdmaDevice& device() const { return device_; }
  [[nodiscard]] const verbs::Vendor& vendor() const { return vendor_; }

  // A handle's lock is held from before its QP is changed in the kernel until its entry says so.
  KeyedMutex<LockRank::kQpHandle>& handles() { return handles_; }
  // Shared by each DEVX creation until its result has been noted. A destroy whose handle is not
  // known holds it, as it may have guessed the handle of one that is under way.
  SharedMutex<LockRank::kDevxCreations>& devx_creations() { return devx_creations_; }
  // These need the handle's lock.
  bool IsKnownDevx(uint32_t handle);
  void SetKnownDevx(uint32_t handle, bool known);

  std::optional<Qp> Find(uint32_t handle);
  std::vector<std::pair<uint32_t, Qp>> All();
  // The handles of those that pass the test, which runs under the table's lock.
  std::vector<uint32_t> Where(absl::FunctionRef<bool(const Qp&)> test);

  Advances::Tickets Advance(Advances& advances, uint32_t handle, const control::Aim& aim) override;

  // Before a command or an exit that ends its connection, as the driver says nothing afterwards.
  void TakeLastLook(const Uverbs& file, uint32_t handle);
  // Likewise for the counters of a QP that is about to be destroyed, or for those of all.
  void SaveCounters(uint32_t handle);
  void SaveCounters() { meters_.ReadSets(device_); }

  // `ending` counts if this ends a connection.
  void Put(uint32_t handle, Qp qp, control::Ending ending = control::Ending::kModified);
  void Erase(uint32_t handle);
  // Takes the number and the type from a QP that the shim says it has made.
  void NoteNew(uint32_t handle, const Qp& made);
  // Returns for how long its sequence numbers are known to have been these.
  absl::Duration NoteSeen(uint32_t handle, SequenceNumbers numbers, absl::Time now);

  // Records the end of each connection. With `forget`, the entries are removed too.
  void RecordEnds(bool forget);

 private:
  void End(const Qp& qp, control::Ending ending) const;
  [[nodiscard]] bool MayHaveCounters(const Qp& qp) const {
    return vendor_.counting == verbs::Counting::kQps && qp.number;
  }

  const SharedFd channel_;
  const host::RdmaDevice device_;
  const verbs::Vendor& vendor_;
  std::atomic<size_t>& total_;
  History& history_;
  Meters& meters_;
  KeyedMutex<LockRank::kQpHandle> handles_;
  SharedMutex<LockRank::kDevxCreations> devx_creations_;

  Mutex<LockRank::kQpTable> mutex_;
  absl::Duration spent_looking_ ABSL_GUARDED_BY(mutex_);  // since its last connect
  std::map<uint32_t, Qp> qps_ ABSL_GUARDED_BY(mutex_);
  Advances::Window window_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint32_t> known_devx_ ABSL_GUARDED_BY(mutex_);
};

// Thread-safe. A table lasts as long as its context, whether or not the broker has a file of that.
class QpTables {
 public:
  // `context_gone` is called for each table that ends.
  QpTables(EventLoop& loop, History& history, Meters& meters, std::function<void()> context_gone)
      : loop_(loop), history_(history), meters_(meters), context_gone_(std::move(context_gone)) {}

  // Finds or makes a context's table. Null, with errno set, if the context cannot be watched.
  std::shared_ptr<QpTable> Of(const SharedFd& channel, const host::RdmaDevice& device,
                              const verbs::Vendor& vendor);
  std::vector<std::shared_ptr<QpTable>> All();
  History& history() { return history_; }

 private:
  EventLoop& loop_;
  History& history_;
  Meters& meters_;
  const std::function<void()> context_gone_;
  std::atomic<size_t> total_ = 0;
  Mutex<LockRank::kQpTables> mutex_;
  std::map<int, std::shared_ptr<QpTable>> tables_
      ABSL_GUARDED_BY(mutex_);  // by the channel, which each keeps open
};

}  // namespace rdmashim::broker
