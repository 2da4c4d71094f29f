#include "broker/rdma/ledger/ledger.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/credentials.h"

namespace rdmashim::broker {

using verbs::Resource;

Ledger::Ledger(const policy::Layers& layers, bool count_all) {
  CountAlso(layers, count_all);
  needs_first_count_.reset();
}

void Ledger::CountAlso(const policy::Layers& layers, bool count_all) {
  const MutexLock lock(mutex_);
  for (const policy::KeyRow& row : policy::kKeys) {
    const Resource resource = row.syntax.resource;
    if (!row.IsLimit() || Counts(resource)) continue;
    if (!count_all && !layers.combined().Restricts(row.key)) continue;
    counted_ |= 1U << Index(resource);
    needs_first_count_.set(Index(resource));
  }
}

void Ledger::NoteLimits(const policy::Layers& layers) {
  for (const policy::KeyRow& row : policy::kKeys) {
    if (row.IsLimit() && layers.combined().Restricts(row.key))
      limited_ |= 1U << Index(row.syntax.resource);
  }
}

void Ledger::NoteUncounted(Resource made, Notification call) {
  const MutexLock lock(mutex_);
  AddInFlight(call, {.uncounted = made});
}

bool Ledger::MayBeRegistering() {
  const MutexLock lock(mutex_);
  ForgetGoneThreads();
  return std::ranges::any_of(in_flight_, [](const PendingCharge& charge) {
    return charge.cost.region || charge.cost.uncounted == Resource::kMr;
  });
}

bool Ledger::Counts(const Cost& cost) const {
  return Counts(cost.object) || cost.replaces || cost.umem_bytes != 0 ||
         (cost.region && Counts(Resource::kPinnedBytes));
}

void Ledger::Watch(const SharedFd& fd, uint32_t driver) {
  const MutexLock lock(mutex_);
  contexts_.Watch(fd, driver);
}

void Ledger::Unwatch(SharedFd fd) {
  const MayBlock closing;
  MutexLock lock(mutex_);
  SettleReleases([&](const Release& release) { return release.file.held == fd; });
  std::vector<Contexts::Released> released = contexts_.Unwatch(fd, InFlight(Resource::kContext));
  SetStale();
  for (const Contexts::Released& one : released) {
    // A reading would keep the context alive past the program's close. It could also deduct a
    // region that goes meanwhile, which the context's refund would deduct again.
    reading_ended_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return std::ranges::none_of(readings_, [&](const Reading* reading) {
        return std::ranges::count(reading->files, one.file.channel, &ContextFile::channel) != 0;
      });
    });
    if (one.refund) *one.refund = PrepareRefund(one.file);
  }
  // Close the files without the lock, as tearing a context down takes time.
  lock.unlock();
  released.clear();
  fd.reset();
  lock.lock();
  contexts_.Reap();
}

void Ledger::Tidy() {
  MutexLock lock(mutex_);
  const bool node_changed = contexts_.TakeEvents();
  contexts_.Reap();
  lock.unlock();
  if (node_changed) Unwatch(nullptr);
}

SharedFd Ledger::ChannelOf(const SharedFd& fd) {
  const MutexLock lock(mutex_);
  return contexts_.ChannelOf(fd);
}

std::vector<LiveContext> Ledger::AllContexts() {
  const MutexLock lock(mutex_);
  return contexts_.All();
}

uint64_t Ledger::LevelWith(const Cost& cost, Resource resource) const {
  if (resource != Resource::kPinnedBytes)
    return objects_[Index(resource)] + DevxLevel(resource) + 1;
  const uint64_t regions = cost.region ? regions_.BytesWith(*cost.region) : regions_.bytes();
  return std::max(regions, regions + DevxLevel(resource) + cost.umem_bytes);  // it may be saturated
}

// Fills in `levels`, recounting where that could change the verdict. On return they are current,
// and no reading blocks the charge.
void Ledger::FindLevels(const Cost& cost, std::vector<policy::Need>& levels,
                        const policy::Layers& layers, bool exact) {
  const auto resource_of = [](const policy::Need& need) {
    return policy::RowOf(need.key).syntax.resource;
  };
  std::bitset<kResources> recounted;
  const auto wants_recount = [&](const policy::Need& need) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const size_t index = Index(resource_of(need));
    return !recounted[index] && (layers.Refuses(need) || needs_first_count_[index] ||
                                 (stale_[index] && (exact || !layers.Allows(need))));
  };
  while (true) {
    Await(reading_ended_, mutex_,
          [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !MustWait(cost); });
    for (policy::Need& need : levels) need.value = LevelWith(cost, resource_of(need));
    const auto need = std::ranges::find_if(levels, wants_recount);
    if (need == levels.end()) return;
    const Resource resource = resource_of(*need);
    recounted.set(Index(resource));
    const uint64_t overcount = Recount(resource).value_or(0);
    need->value = LevelWith(cost, resource);
    if (layers.Allows(*need) ||
        !layers.Allows({.key = need->key, .value = need->value - overcount}))
      continue;
    // The command would fit but for the overcount from concurrent commands. Recount exactly: wait
    // for the destroys under way, and block new charges meanwhile.
    AwaitDestroys(cost.object);
    Recount(resource, true);
  }
}

std::vector<policy::Need> Ledger::Charge(const Cost& cost, Notification call,
                                         const policy::Layers& layers, bool exact) {
  const bool pins = (cost.region || cost.umem_bytes != 0) && Counts(Resource::kPinnedBytes);
  std::vector<policy::Need> levels;
  if (Counts(cost.object)) {
    levels.push_back({.key = policy::LimitOf(cost.object)});
  }
  if (pins) levels.push_back({.key = policy::Key::kPinnedMemory});

  const MutexLock lock(mutex_);
  // A signal may have repeated this call while its first notification was being charged.
  ForgetEarlierCalls(call);
  if (cost.region) AwaitReleaseOfTwin(cost);
  // A failed registration stays in the table until a recount. On-demand ones never reach the
  // limit and so never cause one, and would grow the table without end.
  if (pins && regions_.entries() > prune_regions_at_) {
    prune_regions_at_ = 2 * regions_.entries();  // the others need not wait for it
    Recount(Resource::kPinnedBytes);
    prune_regions_at_ = 2 * regions_.entries() + 1024;
  }
  FindLevels(cost, levels, layers, exact);
  if (std::ranges::any_of(levels, [&](const auto& need) { return layers.Refuses(need); }))
    return levels;

  if (Counts(cost.object)) ++objects_[Index(cost.object)];
  if (cost.object == Resource::kContext) contexts_.ExpectContext();
  // `pins` may be out of date, as a policy may have begun to count regions during the wait.
  if (cost.region && Counts(Resource::kPinnedBytes)) regions_.Add(*cost.region);
  if (cost.replaces) SetStale();
  if (cost.umem_bytes != 0) {
    umems_.Add(cost.umem_bytes);
    has_unsettled_umems_ = true;
  }
  AddInFlight(call, cost);
  return levels;
}

bool Ledger::KeepsPagesReadOnly(const Cost& cost, Notification call) {
  if (!cost.read_only && !cost.widens && cost.object != Resource::kContext) return true;
  const MutexLock lock(mutex_);
  const auto under_way = [this](bool Cost::*kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto is = [kind](const PendingCharge& charge) { return charge.cost.*kind; };
    if (std::ranges::any_of(in_flight_, is)) ForgetGoneThreads();
    return std::ranges::any_of(in_flight_, is);
  };
  if (cost.object == Resource::kContext) {
    // A program that begins afresh is not held to what an earlier one did.
    may_have_read_only_ = may_have_read_only_ && (under_way(&Cost::read_only) || !HasNoRegion());
    return true;
  }
  if (cost.widens ? may_have_read_only_ : under_way(&Cost::widens)) return false;
  may_have_read_only_ |= cost.read_only;
  AddInFlight(call, {.read_only = cost.read_only, .widens = cost.widens});
  return true;
}

bool Ledger::HasNoRegion() {
  contexts_.Reap();
  const std::optional<std::vector<ContextFile>> files = contexts_.Files();
  // The kernel does not list a region while rereg_mr remakes it.
  return files &&
         std::ranges::none_of(in_flight_,
                              [](const PendingCharge& charge) { return charge.cost.replaces; }) &&
         std::ranges::all_of(*files, [](const Uverbs& file) {
           return file.List(UVERBS_OBJECT_MR) == std::vector<uint32_t>();
         });
}

void Ledger::AddInFlight(Notification call, const Cost& cost) {
  if (in_flight_.size() > prune_charges_at_) {
    ForgetGoneThreads();
    prune_charges_at_ = 2 * in_flight_.size() + 64;
  }
  in_flight_.push_back({call, cost});
  for (Reading* reading : readings_) reading->charges.push_back(cost);
  for (Destroy& destroy : destroys_) {
    if (destroy.release) NoteOverlap(*destroy.release, cost);
  }
}

void Ledger::EndEarlierCalls(Notification call) {
  const MutexLock lock(mutex_);
  ForgetEarlierCalls(call);
}

// A worker may come late to a notification that a signal has replaced. Without the comparison of
// ids it would end the newer call's charge, and a recount could then miss that object.
void Ledger::ForgetEarlierCalls(Notification call) {
  if (std::erase_if(in_flight_,
                    [&](const PendingCharge& charge) { return call.Follows(charge.call); }) != 0)
    command_ended_.NotifyAll();
  SettleReleases([&](const Release& release) { return call.Follows(release.call); });
}

void Ledger::End(Notification call) {
  const MutexLock lock(mutex_);
  std::erase_if(in_flight_, [&](const PendingCharge& charge) { return charge.call == call; });
}

void Ledger::SetStale() {
  stale_.set();
  ++times_set_stale_;
}

void Ledger::MarkStale() {
  const MutexLock lock(mutex_);
  SetStale();
}

Result Ledger::Refund(Resource resource, Uverbs file, uint64_t handle,
                      absl::FunctionRef<Result()> destroy) {
  if (resource == Resource::kPinnedBytes)
    return RefundUmem(file, static_cast<uint32_t>(handle), destroy);
  if (!Counts(resource)) return destroy();

  const MutexLock lock(mutex_);
  const auto listed = destroys_.insert(destroys_.end(), {resource, ++last_destroy_});
  Result result = -EINTR;
  const absl::Cleanup end = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    destroys_.erase(listed);
    command_ended_.NotifyAll();
    if (result == 0) Deduct(resource, 1, {});
  };
  const MutexUnlock unlocked(mutex_);
  result = destroy();
  return result;
}

void Ledger::AwaitCommands(absl::FunctionRef<bool()> are_over) {
  if (are_over()) return;
  const MayBlock waiting;
  command_ended_.WaitFor(mutex_, kLongestWait, are_over);
}

// Waits for the destroys that are under way now, and not for later ones.
void Ledger::AwaitDestroys(Resource resource) {
  const auto is_awaited = [resource, last = last_destroy_](const Destroy& destroy) {
    return destroy.resource == resource && destroy.serial <= last;
  };
  AwaitCommands([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(destroys_, is_awaited);
  });
}

void Ledger::Deduct(Resource resource, uint64_t objects, std::span<const Extent> regions) {
  for (Reading* reading : readings_) {
    if (reading->resource != resource) continue;
    SetStale();  // it may have listed these
    for (const Extent& extent : regions) {
      if (regions_.Knows(extent)) reading->refunded_lengths.insert(extent.length);
    }
  }
  objects_[Index(resource)] -= std::min(objects_[Index(resource)], objects);
  for (const Extent& extent : regions) regions_.Remove(extent);
}

uint64_t Ledger::InFlight(Resource resource) const {
  return static_cast<uint64_t>(std::ranges::count_if(
      in_flight_, [&](const PendingCharge& charge) { return charge.cost.object == resource; }));
}

void Ledger::ForgetGoneThreads() {
  std::erase_if(in_flight_, [](const PendingCharge& charge) { return IsGone(charge.call.thread); });
  SettleReleases([](const Release& release) { return IsGone(release.call.thread); });
}

}  // namespace rdmashim::broker
