// The broker's mutexes, and the order in which they are taken.
//
// Clang's thread-safety analysis checks the guarded data, and the order of the locks that one
// function takes. A build with a sanitizer also checks the order across functions, at run time.
// In any other build these types cost what the standard ones do.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <shared_mutex>

#include "absl/base/thread_annotations.h"

// Unlike ABSL_UNLOCK_FUNCTION, this lets clang see that a destructor takes the mutex back.
#ifdef __clang__
#define RDMASHIM_RELEASE(mutex) __attribute__((release_capability(mutex)))
#else
#define RDMASHIM_RELEASE(mutex)
#endif

namespace rdmashim {

// A thread may take a lock only if its rank comes after those of all the locks that it holds.
enum class LockRank : uint8_t {
  kAdmission,  // Admission: the filters and members that tasks share
  kCompiling,  // Sandbox: one nested launch's policy is compiled at a time
  kChanging,   // Sandbox: a change of policy, or a member's entry

  // Held while a command is judged, which may end the sessions of processes that have exited.
  kSlot,           // SlotState: one slot of a mailbox
  kDevxCreations,  // QpTable: shared by the DEVX creations under way in a context
  kQpHandle,       // QpTable: one QP, until its entry agrees with the kernel
  kCmId,           // CmIds: one rdma_cm id, from the verdict until the command has run

  kSessions,         // Sessions: the table
  kClosingSessions,  // Sessions: shared while the files of ended sessions are closed
  kDoorbells,        // DoorbellThread: the ringing of a process's doorbells
  kSession,          // Session: its files
  kEventWaits,       // EventWaits: the threads that wait for an rdma_cm event
  kCmFile,           // CmFile: its watch in the event loop
  kVerbsFile,        // VerbsFile: its link to a QpTable
  kLedger,           // Ledger: all counts and contexts
  kReadingSets,      // Meters: one reading of the kernel's counter sets at a time
  kQpTables,         // QpTables: the list of tables
  kQpTable,          // QpTable: its entries
  kConnectedIds,     // ConnectedIds: its entries
  kHistory,          // History: all of it
  kMeters,           // Meters: its tables
  kHolds,            // Holds: the sandbox's, and their entries on the node
  kTypesOfService,   // CmIds: which ids have a type of service
  kCmAnswers,        // GivenCmAnswers: their places in the mailboxes
  kLastingCaller,    // OnLastingThread: one caller at a time
  kLastingWork,      // OnLastingThread: the work and its result

  kSandbox,      // Sandbox: its lists
  kLaunches,     // Member: its nested launches
  kGenerations,  // Member: its generations
  kLabels,       // ProcessLabels
  kAuditor,      // Auditor: its tallies, learner and choice of log
  kAuditLog,     // AuditLog: its queue
  kHeldKeys,     // KeyedMutex: which keys are held

  // No other lock is taken under these.
  kWitnesses,       // Witnesses: a process's current witness
  kGpuHelpers,      // GpuHelpers: the idle helpers
  kNetlinkSockets,  // NetlinkSockets: the open sockets
  kNetlinkPorts,    // BareNetlink: each socket's port id
  kDeviceCache,     // RdmaGrant: the devices by kernel index
  kPeers,           // each cache of addresses, owners and peers
  kReported,        // RefuseCall: the refusals that have been reported
  kEventLoop,       // EventLoop: its watches
  kWorkers,         // Workers: the threads' roles. MayBlock takes it, under any other lock.

  kCount,
};

namespace lock_order {

// For clang: each scoped lock also acquires the capability of its rank, and these form a chain.
struct ABSL_LOCKABLE Capability {};
template <LockRank kRank>
struct Of {
  static constexpr auto kNext = static_cast<LockRank>(static_cast<int>(kRank) + 1);
  static inline Capability lock_rank ABSL_ACQUIRED_BEFORE(Of<kNext>::lock_rank);
};
template <>
struct Of<LockRank::kCount> {
  static inline Capability lock_rank;
};

#ifdef RDMASHIM_CHECK_LOCK_ORDER
inline constinit thread_local uint64_t held = 0;  // a bit for each rank
static_assert(static_cast<int>(LockRank::kCount) <= 64);

inline void NoteLock(LockRank taken) {
  const int bit = static_cast<int>(taken);
  if (held >> bit != 0) {
    fprintf(stderr, "rdmashim: a lock of rank %d is taken under one of rank %d; see LockRank\n",
            bit, 63 - __builtin_clzll(held));
    abort();
  }
  held |= uint64_t{1} << bit;
}
inline void NoteUnlock(LockRank freed) { held &= ~(uint64_t{1} << static_cast<int>(freed)); }
#else
inline void NoteLock(LockRank /*taken*/) {}
inline void NoteUnlock(LockRank /*freed*/) {}
#endif

}  // namespace lock_order

template <LockRank kRank, typename Native = std::mutex>
class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    lock_order::NoteLock(kRank);
    native_.lock();
  }
  void unlock() ABSL_UNLOCK_FUNCTION() {
    lock_order::NoteUnlock(kRank);
    native_.unlock();
  }
  void lock_shared() ABSL_SHARED_LOCK_FUNCTION() {
    lock_order::NoteLock(kRank);
    native_.lock_shared();
  }
  void unlock_shared() ABSL_UNLOCK_FUNCTION() {
    lock_order::NoteUnlock(kRank);
    native_.unlock_shared();
  }
  // For a lambda that a template of ours calls, where clang loses sight of the caller's lock.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class CondVar;
  Native native_;
};

template <LockRank kRank>
using SharedMutex = Mutex<kRank, std::shared_mutex>;

// Holds a mutex until the end of the scope, or until unlock.
template <LockRank kRank, typename Native>
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex<kRank, Native>& mutex)
      ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex, lock_order::Of<kRank>::lock_rank)
      : lock_(mutex) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

  void unlock() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock_.lock(); }

 private:
  std::unique_lock<Mutex<kRank, Native>> lock_;
};

// Releases a held mutex until the end of the scope.
template <LockRank kRank>
class ABSL_SCOPED_LOCKABLE MutexUnlock {
 public:
  explicit MutexUnlock(Mutex<kRank>& mutex) RDMASHIM_RELEASE(mutex) : mutex_(mutex) {
    mutex_.unlock();
  }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() ABSL_UNLOCK_FUNCTION() { mutex_.lock(); }

 private:
  Mutex<kRank>& mutex_;
};

// As std::condition_variable. A predicate that reads guarded data is annotated with its mutex.
class CondVar {
 public:
  void NotifyOne() { native_.notify_one(); }
  void NotifyAll() { native_.notify_all(); }

  template <LockRank kRank>
  void Wait(Mutex<kRank>& mutex, auto ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    native_.wait(Borrowed(mutex.native_, kRank).lock, ready);
  }
  // The predicate is optional.
  template <LockRank kRank>
  auto WaitFor(Mutex<kRank>& mutex, std::chrono::nanoseconds timeout, auto... ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return native_.wait_for(Borrowed(mutex.native_, kRank).lock, timeout, ready...);
  }

 private:
  struct Borrowed {
    Borrowed(std::mutex& held, LockRank rank) : owner(held, std::adopt_lock) {
      lock_order::NoteUnlock(rank);
      lock_order::NoteLock(rank);  // a wait takes the mutex anew, under all else that is held
    }
    ~Borrowed() { owner.release(); }
    std::unique_lock<std::mutex> owner;
    std::unique_lock<std::mutex>& lock = owner;
  };

  std::condition_variable native_;
};

}  // namespace rdmashim
