// Counts the sandbox's objects against its limits.
//
// The broker sees neither the result of a command that runs in the caller, nor which fd it finally
// ran on. So the ledger keeps an upper bound. It rises with each command that is allowed, and falls
// only on evidence from the kernel: a destroy that the broker ran, a region or a context that has
// gone, or a recount of every context's list.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <bitset>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "base/may_block.h"
#include "base/mutex.h"
#include "broker/notify/notification.h"
#include "broker/rdma/ledger/contexts.h"
#include "broker/rdma/ledger/cost.h"
#include "broker/rdma/ledger/devx_objects.h"
#include "broker/rdma/ledger/regions.h"
#include "policy/layers.h"

namespace rdmashim::broker {

// Thread-safe.
class Ledger {
 public:
  // With `count_all`, resources that have no limit are counted too.
  Ledger(const policy::Layers& layers, bool count_all);

  // Begins to count what a changed policy limits. CatchUp must follow once the commands that began
  // earlier are over, and returns false if some context cannot be listed.
  void CountAlso(const policy::Layers& layers, bool count_all);
  bool CatchUp();

  [[nodiscard]] bool Counts(verbs::Resource resource) const {
    return (counted_ >> Index(resource) & 1) != 0;
  }
  [[nodiscard]] bool Counts(const Cost& cost) const;
  void NoteLimits(const policy::Layers& layers);
  // Whether any member has had a limit on it. A shared sandbox counts more than that.
  [[nodiscard]] bool Limits(verbs::Resource resource) const {
    return (limited_ >> Index(resource) & 1) != 0;
  }

  void Watch(const SharedFd& fd, uint32_t driver);
  // Closes the file too, unless the caller keeps it.
  void Unwatch(SharedFd fd);
  // Closes what would keep a device from being removed. It is due when `events` is readable.
  void Tidy();
  // The next three forward to Contexts.
  [[nodiscard]] int events() const { return events_; }
  SharedFd ChannelOf(const SharedFd& fd);
  std::vector<LiveContext> AllContexts();

  // Returns the level that each counted resource would reach, as needs. Charges unless the caller's
  // layers refuse one of them. The charge stays in flight until its thread calls again, or End.
  // With `exact`, the levels are not merely bounds where a recount would lower them.
  std::vector<policy::Need> Charge(const Cost& cost, Notification call,
                                   const policy::Layers& layers, bool exact);

  // Some drivers' rereg_mr lets the NIC write to pages that were pinned for reading, such as the
  // sealed window's. A request shows neither the old rights nor for certain which region it means,
  // so this returns false if any region may be read-only. It stays in flight as a charge does.
  bool KeepsPagesReadOnly(const Cost& cost, Notification call);

  // A limit that is added later must not miss what this command in the caller has yet to make.
  void NoteUncounted(verbs::Resource made, Notification call);
  // Whether a region that has been allowed may not be on the lists yet.
  bool MayBeRegistering();

  // The thread has made this call, so its earlier ones are over.
  void EndEarlierCalls(Notification call);
  void End(Notification call);

  // The bound may be too high, as after a create that failed. This only prompts a recount, so it
  // is safe to call on the program's say-so.
  void MarkStale();

  // Runs a destroy, and refunds it if it succeeds.
  Result Refund(verbs::Resource resource, Uverbs file, uint64_t handle,
                absl::FunctionRef<Result()> destroy);

  // The caller is about to deregister this region. It is refunded if it has gone when that thread
  // next calls. Returns whether that call is worth making at once.
  bool ExpectRelease(Uverbs file, uint32_t handle, pid_t process, Notification call);
  // While the ledger queries a region, the kernel fails its deregistration with EBUSY.
  [[nodiscard]] uint64_t region_queries() const { return region_queries_ended_; }
  [[nodiscard]] bool HasQueriedRegionsSince(uint64_t queries) const {
    return region_queries_begun_ != queries;
  }

  // The broker has made a DEVX object under the charge of `call`, or has destroyed one. The caller
  // sees to it that the handle means that object until this returns.
  void AddDevxObject(Uverbs file, uint32_t handle, verbs::Resource resource, Notification call);
  void RemoveDevxObject(Uverbs file, uint32_t handle);
  // Matches the UMEM charges of finished commands with the handles that the kernel lists.
  void SettleUmems();

  // Returns the present use, after a recount. The kernel does not say which regions pin nothing, so
  // if pinned memory is not counted, all are taken as pinned.
  uint64_t Used(verbs::Resource resource);

 private:
  static constexpr size_t kResources = static_cast<size_t>(verbs::Resource::kCount);
  static constexpr std::chrono::seconds kLongestWait{2};  // for another thread's command
  static size_t Index(verbs::Resource resource) { return static_cast<size_t>(resource); }

  struct PendingCharge {
    Notification call;
    Cost cost;
  };

  // A deregistration that has been allowed.
  struct Release {
    Notification call;
    pid_t process;
    ContextFile file;
    uint32_t handle;
    QueriedRegion region;
    bool refunds_object;
    bool may_be_replaced = false;  // a new region may have its handle by now
    bool may_be_remade = false;    // rereg_mr may have changed it
  };

  // A destroy that is under way. Its object counts until it has been refunded.
  struct Destroy {
    verbs::Resource resource;
    uint64_t serial = 0;
    std::optional<Extent> extent{};  // the pinned memory to refund
    std::optional<Release> release{};
  };

  // A reading of the kernel's lists, during which other commands go on.
  struct Reading {
    verbs::Resource resource;
    std::vector<ContextFile> files;
    bool stops_charges = false;  // of its resource
    // What the lists may miss: the charges that were in flight at its start, and then all since.
    std::vector<Cost> charges{};
    absl::flat_hash_set<uint64_t> refunded_lengths{};
  };

  // The objects that the kernel's lists showed.
  struct Listing {
    uint64_t objects = 0;
    std::vector<Extent> regions;
    bool complete = true;
  };

  Result RefundUmem(Uverbs file, uint32_t handle, absl::FunctionRef<Result()> destroy);
  Result MeasureRegion(const ContextFile& file, uint32_t handle, Extent& extent);
  Listing List(verbs::Resource resource, std::span<const ContextFile> files);

  [[nodiscard]] uint64_t LevelWith(const Cost& cost, verbs::Resource resource) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] uint64_t InFlight(verbs::Resource resource) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] uint64_t DevxLevel(verbs::Resource resource) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] bool MustWait(const Cost& cost) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddInFlight(Notification call, const Cost& cost) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Deduct(verbs::Resource resource, uint64_t objects, std::span<const Extent> regions)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetStale() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FindUmems() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SettleReleases(absl::FunctionRef<bool(const Release&)> is_due)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  [[nodiscard]] bool HasGone(const Release& release) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static void NoteOverlap(Release& release, const Cost& cost);
  bool HasNoRegion() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetEarlierCalls(Notification call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetGoneThreads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets the bound from a finished reading. Its result is Recount's.
  std::optional<uint64_t> ApplyRecount(const Reading& reading, size_t early_charges, Listing found)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The functions below may release the mutex for a while.
  void FindLevels(const Cost& cost, std::vector<policy::Need>& levels, const policy::Layers& layers,
                  bool exact) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitDestroys(verbs::Resource resource) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitReleaseOfTwin(const Cost& cost) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // A command's end may never be reported, so this gives up after a while.
  void AwaitCommands(absl::FunctionRef<bool()> are_over) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Listing Read(Reading& reading) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the most by which concurrent commands may have inflated the new bound, or nothing if
  // the lists could not be read.
  std::optional<uint64_t> Recount(verbs::Resource resource, bool stop_charges = false)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::function<void()> PrepareRefund(const ContextFile& file)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Contexts are always counted, or one could hide from a later change of policy.
  std::atomic<uint32_t> counted_ = 1U << Index(verbs::Resource::kContext);
  std::atomic<uint32_t> limited_ = 0;
  std::atomic<uint64_t> region_queries_begun_ = 0;
  std::atomic<uint64_t> region_queries_ended_ = 0;

  Mutex<LockRank::kLedger> mutex_;
  Contexts contexts_ ABSL_GUARDED_BY(mutex_);
  const int events_ = contexts_.events();
  std::array<uint64_t, kResources> objects_ ABSL_GUARDED_BY(mutex_){};
  Regions regions_ ABSL_GUARDED_BY(mutex_);
  size_t prune_regions_at_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Reading*> readings_ ABSL_GUARDED_BY(mutex_);
  CondVar reading_ended_;
  std::list<Destroy> destroys_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_destroy_ ABSL_GUARDED_BY(mutex_) = 0;
  CondVar command_ended_;
  // The resources whose bound a recount might lower.
  std::bitset<kResources> stale_ ABSL_GUARDED_BY(mutex_);
  uint64_t times_set_stale_ ABSL_GUARDED_BY(mutex_) = 0;
  // The resources that a change of policy began to count. Until a recount, their bound is too low.
  std::bitset<kResources> needs_first_count_ ABSL_GUARDED_BY(mutex_);
  std::vector<PendingCharge> in_flight_ ABSL_GUARDED_BY(mutex_);
  size_t prune_charges_at_ ABSL_GUARDED_BY(mutex_) = 0;
  bool may_have_read_only_ ABSL_GUARDED_BY(mutex_) = false;

  UnsettledUmems umems_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_unsettled_umems_ = false;
  size_t umem_destroys_ ABSL_GUARDED_BY(mutex_) = 0;  // under way
};

}  // namespace rdmashim::broker
