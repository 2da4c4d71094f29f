// What the broker keeps for one process, from its first use of a device to its exit or exec.
#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "audit/identity.h"
#include "base/mutex.h"
#include "base/shared_memory.h"
#include "broker/notify/window.h"
#include "broker/notify/witness.h"
#include "broker/rdma/objects/device_file.h"
#include "broker/rdma/objects/doorbell_thread.h"
#include "broker/rdma/objects/event_waits.h"
#include "broker/rdma/objects/qp_probe.h"
#include "broker/session/gid_queries.h"
#include "broker/session/gpu_helper.h"
#include "protocol/mailbox.h"

namespace rdmashim::broker {

class Session;

// What the broker keeps for one slot of the mailbox, where the program cannot change it.
struct SlotState {
  // A worker may come late to a notification that a signal has replaced, and must then leave the
  // slot to the newer one.
  bool TakeIfLatest(Notification call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (latest && latest->IsNewerThan(call)) return false;
    latest = call;
    return true;
  }

  Mutex<LockRank::kSlot> mutex;
  std::optional<Notification> latest ABSL_GUARDED_BY(mutex);

  // The last call that the broker ran. A signal can repeat it, and then gets the same result.
  uint64_t sequence ABSL_GUARDED_BY(mutex) = 0;
  bool running ABSL_GUARDED_BY(mutex) = false;
  std::optional<uint64_t> reply_to ABSL_GUARDED_BY(mutex);  // none while it has only been posted
  Result result ABSL_GUARDED_BY(mutex) = 0;

  // The system call that may still be reading the sealed part.
  std::optional<Notification> reader ABSL_GUARDED_BY(mutex);
  // A witness that was alive before the sealed part was last found in the process's address space.
  std::weak_ptr<const Witness> mapped_since ABSL_GUARDED_BY(mutex);

  // The last create_qp, of which the shim will give the handle and the number.
  std::weak_ptr<VerbsFile> new_qp_file ABSL_GUARDED_BY(mutex);
  Qp new_qp ABSL_GUARDED_BY(mutex);

  // What is left to do at the last sealed command's Op::kDone, if the shim sends one.
  std::function<void(const Session&, protocol::Slot&, bool failed)> when_done
      ABSL_GUARDED_BY(mutex);

  UniqueFd maps ABSL_GUARDED_BY(mutex);  // from Op::kPassMaps

  // For the poller, which looks for bursts.
  std::atomic<std::chrono::steady_clock::time_point> last_answer;
  std::atomic<unsigned> calls_in_burst = 0;

  // The broker's end of Op::kOpenFdSocket's socket. Only the call that set `running` uses it.
  UniqueFd fd_socket;
};

// Thread-safe.
class Session {
 public:
  static absl::StatusOr<std::shared_ptr<Session>> Create(const Owner& owner);
  Session(const Owner& owner, UniqueFd pidfd, SharedMemory mailbox, Window window);

  [[nodiscard]] pid_t process() const { return identity().process; }
  [[nodiscard]] const audit::Identity& identity() const { return owner_->identity; }
  [[nodiscard]] const std::shared_ptr<const Owner>& owner() const { return owner_; }
  [[nodiscard]] int pidfd() const { return pidfd_.get(); }
  [[nodiscard]] int mailbox_fd() const { return mailbox_.fd(); }
  [[nodiscard]] protocol::Mailbox& mailbox() const {
    return *reinterpret_cast<protocol::Mailbox*>(mailbox_.bytes().data());
  }
  [[nodiscard]] const Window& window() const { return window_; }
  // As wait gives it, once the process has called exit or _exit.
  [[nodiscard]] std::optional<int> WaitStatus() const;
  Witnesses& witnesses() { return witnesses_; }
  SlotState& slot(size_t index) { return slots_[index]; }
  DoorbellThread& doorbell_thread() { return doorbell_thread_; }
  EventWaits& event_waits() { return *event_waits_; }
  QpProbe& qp_probe() { return qp_probe_; }
  GidQueries& gid_queries() { return gid_queries_; }
  GpuHelpers& gpu_helpers() { return gpu_helpers_; }

  // Files are kept under the program's fd numbers, as the shim reports them. A lie there can only
  // send a command to another of the same process's files, where it is judged as such.
  DeviceFile Find(int fd);
  std::vector<DeviceFile> Files();
  static constexpr size_t kMostFiles = 1024;  // with the closed ones that a thread waits on
  bool IsFull();
  void Put(int fd, DeviceFile file);
  void Drop(int fd);
  void DropAll();

  // The shim says what a create_qp has made; see protocol::NewQp.
  void ExpectNewQp(SlotState& slot, const std::shared_ptr<VerbsFile>& file, uint32_t type,
                   bool probe) ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);
  void TakeNewQp(SlotState& slot, QpTables& tables) ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);
  void TakeNewQps(QpTables& tables);

  // The QP access flags that rdma_cm has proposed to this process.
  void NoteProposedAccess(uint32_t access);
  bool IsProposedAccess(uint64_t access);
  // Likewise its traffic classes, each with the one that was asked for before [rdma.set].
  void NoteProposedClass(uint8_t proposed, uint8_t asked) { asked_behind_[proposed] = asked + 1; }
  [[nodiscard]] std::optional<uint8_t> AskedBehind(uint8_t proposed) const {
    const unsigned noted = asked_behind_[proposed];
    return noted == 0 ? std::nullopt : std::optional(static_cast<uint8_t>(noted - 1));
  }

  // The process's /proc/PID/mem, if it has had to pass it to the broker.
  SharedFd memory();
  void SetMemory(UniqueFd memory);

 private:
  void NoteClosed(const DeviceFile& file);
  [[nodiscard]] size_t IndexOf(const SlotState& slot) const { return &slot - slots_.data(); }

  const std::shared_ptr<const Owner> owner_;
  const UniqueFd pidfd_;
  const SharedMemory mailbox_;
  const Window window_;
  Witnesses witnesses_{process()};
  std::array<SlotState, protocol::kSlots> slots_;
  std::atomic<uint64_t> qp_slots_ = 0;  // a bit for each that has made a QP
  static_assert(protocol::kSlots <= 64);
  QpProbe qp_probe_;
  GidQueries gid_queries_;
  std::array<std::atomic<uint16_t>, 256> asked_behind_{};  // each is one more, or 0

  Mutex<LockRank::kSession> mutex_;
  absl::flat_hash_map<int, DeviceFile> files_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> proposals_ ABSL_GUARDED_BY(mutex_);
  SharedFd memory_ ABSL_GUARDED_BY(mutex_);

  const std::shared_ptr<EventWaits> event_waits_ = std::make_shared<EventWaits>(process());
  GpuHelpers gpu_helpers_;

  DoorbellThread doorbell_thread_;  // last, as its thread uses the rest
};

}  // namespace rdmashim::broker
