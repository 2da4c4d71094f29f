#include "broker/ledger/ledger.h"

#include <algorithm>

#include "base/credentials.h"

namespace rdmashim::broker {
namespace {

using verbs::Resource;

// The kernel's object type for each resource that it lists.
constexpr auto kObjects = std::to_array<std::pair<Resource, uint16_t>>({
    {Resource::kPd, UVERBS_OBJECT_PD},
    {Resource::kMr, UVERBS_OBJECT_MR},
    {Resource::kCq, UVERBS_OBJECT_CQ},
    {Resource::kQp, UVERBS_OBJECT_QP},
    {Resource::kSrq, UVERBS_OBJECT_SRQ},
    {Resource::kAh, UVERBS_OBJECT_AH},
});

uint16_t ObjectOf(Resource resource) {
  return std::ranges::find(kObjects, resource, &std::pair<Resource, uint16_t>::first)->second;
}

// Returns whether these are all of the context's regions.
bool AddRegions(const Uverbs& file, std::vector<Extent>& extents) {
  const std::optional<std::vector<uint32_t>> handles = file.List(UVERBS_OBJECT_MR);
  if (!handles) return false;
  for (const uint32_t handle : *handles) {
    Extent extent;
    const Result result = file.QueryRegion(handle, extent);
    if (result == 0) extents.push_back(extent);
    if (result != 0 && result != -ENOENT) return false;
  }
  return true;
}

}  // namespace

Ledger::Ledger(const policy::Layers& layers, bool count_all)
    : contexts_([this](const Uverbs& file) { return PrepareRefund(file); }) {
  CountAlso(layers, count_all);
  behind_.reset();
}

void Ledger::CountAlso(const policy::Layers& layers, bool count_all) {
  const std::lock_guard lock(mutex_);
  for (const policy::KeyRow& row : policy::kKeys) {
    const Resource resource = row.syntax.resource;
    if (!row.IsLimit() || Counts(resource)) continue;
    if (!count_all && !layers.combined().Restricts(row.key)) continue;
    counted_ |= 1U << Index(resource);
    behind_.set(Index(resource));
  }
}

bool Ledger::CatchUp() {
  const std::lock_guard lock(mutex_);
  bool whole = true;
  for (size_t i = 0; i < kResources; ++i) {
    if (behind_[i]) whole &= Recount(static_cast<Resource>(i));
  }
  return whole;
}

void Ledger::NoteUncounted(Resource made, Notification call) {
  const std::lock_guard lock(mutex_);
  AddInFlight(call, {.uncounted = made});
}

bool Ledger::MayBeRegistering() {
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
  contexts_.Watch(fd, driver);
}

void Ledger::Unwatch(SharedFd fd) {
  std::unique_lock lock(mutex_);
  std::vector<SharedFd> released = contexts_.Unwatch(fd, InFlight(Resource::kContext));
  stale_.set();
  // Without the lock, as tearing a context down takes time.
  lock.unlock();
  released.clear();
  fd.reset();
  lock.lock();
  contexts_.Reap();
}

SharedFd Ledger::ChannelOf(const SharedFd& fd) {
  const std::lock_guard lock(mutex_);
  return contexts_.ChannelOf(fd);
}

std::vector<LiveContext> Ledger::AllContexts() {
  const std::lock_guard lock(mutex_);
  return contexts_.All();
}

uint64_t Ledger::LevelWith(const Cost& cost, Resource resource) const {
  if (resource != Resource::kPinnedBytes)
    return objects_[Index(resource)] + DevxLevel(resource) + 1;
  const uint64_t regions = cost.region ? regions_.BytesWith(*cost.region) : regions_.bytes();
  return std::max(regions, regions + DevxLevel(resource) + cost.umem_bytes);  // it may be saturated
}

std::vector<policy::Need> Ledger::Charge(const Cost& cost, Notification call,
                                         const policy::Layers& layers, bool exact) {
  const bool pins = (cost.region || cost.umem_bytes != 0) && Counts(Resource::kPinnedBytes);
  std::vector<policy::Need> levels;
  if (Counts(cost.object)) {
    levels.push_back({.key = policy::LimitOf(cost.object)});
  }
  if (pins) levels.push_back({.key = policy::Key::kPinnedMemory});

  const std::lock_guard lock(mutex_);
  // A failed registration stays in the table until a recount. On-demand ones never reach the
  // limit and so never cause one, and would grow the table without end.
  if (pins && regions_.entries() > prune_regions_at_) {
    Recount(Resource::kPinnedBytes);
    prune_regions_at_ = 2 * regions_.entries() + 1024;
  }
  bool allowed = true;
  for (policy::Need& need : levels) {
    const Resource resource = policy::RowOf(need.key).syntax.resource;
    need.value = LevelWith(cost, resource);
    const bool over = !layers.Allows(need);
    if (layers.Refuses(need) || behind_[Index(resource)] ||
        ((over || exact) && stale_[Index(resource)])) {
      Recount(resource);
      need.value = LevelWith(cost, resource);
    }
    allowed &= !layers.Refuses(need);
  }
  if (!allowed) return levels;

  if (Counts(cost.object)) ++objects_[Index(cost.object)];
  if (cost.object == Resource::kContext) contexts_.ExpectContext();
  if (pins && cost.region) regions_.Add(*cost.region);
  if (cost.replaces) stale_.set();
  unsettled_bytes_ = std::min(unsettled_bytes_ + cost.umem_bytes, uint64_t{1} << 62);
  largest_unsettled_ = std::max(largest_unsettled_, cost.umem_bytes);
  AddInFlight(call, cost);
  return levels;
}

bool Ledger::KeepsPagesReadOnly(const Cost& cost, Notification call) {
  if (!cost.read_only && !cost.widens && cost.object != Resource::kContext) return true;
  const std::lock_guard lock(mutex_);
  const auto under_way = [this](bool Cost::*kind) {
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
  const std::optional<std::vector<Uverbs>> files = contexts_.Files();
  // One that is being remade is off the lists.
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
}

void Ledger::EndEarlierCalls(Notification call) {
  const std::lock_guard lock(mutex_);
  // A worker may come late to a notification that a signal has replaced. Without the comparison of
  // ids it would end the newer call's charge, and a recount could then miss that object.
  std::erase_if(in_flight_, [&](const PendingCharge& charge) {
    return charge.call.thread == call.thread && static_cast<int64_t>(call.id - charge.call.id) > 0;
  });
}

void Ledger::End(Notification call) {
  const std::lock_guard lock(mutex_);
  std::erase_if(in_flight_, [&](const PendingCharge& charge) {
    return charge.call.thread == call.thread && charge.call.id == call.id;
  });
}

void Ledger::MarkStale() {
  const std::lock_guard lock(mutex_);
  stale_.set();
}

Result Ledger::Refund(Resource resource, Uverbs file, uint64_t handle,
                      const std::function<Result()>& destroy) {
  if (resource == Resource::kPinnedBytes)
    return RefundUmem(file, static_cast<uint32_t>(handle), destroy);
  const bool unpins = resource == Resource::kMr && Counts(Resource::kPinnedBytes);
  if (!Counts(resource) && !unpins) return destroy();

  // Held so that the handle still means the region that was queried.
  std::optional<KeyedMutex::Lock> same_region;
  if (unpins) same_region.emplace(region_handles_, handle);
  std::unique_lock lock(mutex_);
  const auto recounts = recounts_;
  lock.unlock();
  Extent extent;
  const bool measured = unpins && file.QueryRegion(handle, extent) == 0;
  if (const Result result = destroy(); result != 0) return result;

  // A recount during the destroy may already have left the object out, and it must not be
  // refunded twice. If that recount still saw it, the next one refunds it.
  lock.lock();
  const auto current = [&](Resource one) { return recounts[Index(one)] == recounts_[Index(one)]; };
  uint64_t& objects = objects_[Index(resource)];
  if (current(resource) && objects > 0) --objects;
  if (current(Resource::kPinnedBytes) && measured) regions_.Remove(extent);
  if (recounts != recounts_) stale_.set();
  return 0;
}

uint64_t Ledger::Used(Resource resource) {
  const std::lock_guard lock(mutex_);
  Recount(resource);
  return LevelWith({}, resource) - (resource == Resource::kPinnedBytes ? 0 : 1);
}

uint64_t Ledger::InFlight(Resource resource) const {
  return static_cast<uint64_t>(std::ranges::count_if(
      in_flight_, [&](const PendingCharge& charge) { return charge.cost.object == resource; }));
}

// The program cannot destroy objects without the broker, so the context has at least these when it
// goes. That refunds a close or a kill even while no recount is possible.
std::function<void()> Ledger::PrepareRefund(const Uverbs& file) {
  std::array<uint64_t, kResources> held{};
  held[Index(Resource::kContext)] = 1;
  for (const auto& [resource, object] : kObjects) {
    if (Counts(resource)) {
      held[Index(resource)] = file.List(object).value_or(std::vector<uint32_t>{}).size();
    }
  }
  std::vector<Extent> extents;
  if (Counts(Resource::kPinnedBytes)) AddRegions(file, extents);
  return [this, held, extents] {
    for (size_t i = 0; i < kResources; ++i) objects_[i] -= std::min(objects_[i], held[i]);
    for (const Extent& extent : extents) regions_.Remove(extent);
  };
}

void Ledger::ForgetGoneThreads() {
  std::erase_if(in_flight_, [](const PendingCharge& charge) { return IsGone(charge.call.thread); });
}

bool Ledger::Recount(Resource resource) {
  // Before the lists are read. A thread that made its object and exited after the read would
  // otherwise be counted neither there nor in flight.
  ForgetGoneThreads();
  contexts_.Reap();
  if (resource == Resource::kPinnedBytes) FindUmems();
  const Resource object = resource == Resource::kPinnedBytes ? Resource::kMr : resource;
  const auto any_in_flight = [this](const auto& test) {
    return std::ranges::any_of(in_flight_, test, &PendingCharge::cost);
  };
  if (object == Resource::kMr && any_in_flight(&Cost::replaces)) return false;
  if (!(resource == Resource::kPinnedBytes ? RecountRegions() : RecountObjects(resource)))
    return false;
  ++recounts_[Index(resource)];
  if (!any_in_flight([object](const Cost& cost) { return cost.uncounted == object; }))
    behind_.reset(Index(resource));
  stale_[Index(resource)] = !in_flight_.empty();
  return true;
}

bool Ledger::RecountObjects(Resource resource) {
  uint64_t total = InFlight(resource);
  if (resource == Resource::kContext) {
    const std::optional<uint64_t> contexts = contexts_.Count();
    if (!contexts) return false;
    total += *contexts;
  } else {
    const std::optional<std::vector<Uverbs>> files = contexts_.Files();
    if (!files) return false;
    for (const Uverbs& file : *files) {
      const std::optional<std::vector<uint32_t>> handles = file.List(ObjectOf(resource));
      if (!handles) return false;
      total += handles->size();
    }
  }
  uint64_t& bound = objects_[Index(resource)];
  bound = behind_[Index(resource)] ? total : std::min(bound, total);
  return true;
}

bool Ledger::RecountRegions() {
  const std::optional<std::vector<Uverbs>> files = contexts_.Files();
  if (!files) return false;
  std::vector<Extent> extents;
  for (const PendingCharge& charge : in_flight_) {
    if (charge.cost.region && charge.cost.region->length != 0)
      extents.push_back(*charge.cost.region);
  }
  if (!std::ranges::all_of(*files, [&](const Uverbs& file) { return AddRegions(file, extents); })) {
    return false;
  }
  if (!behind_[Index(Resource::kPinnedBytes)]) return regions_.LowerTo(extents);
  // The kernel does not say which regions pin nothing.
  regions_ = {};
  for (const Extent& extent : extents) regions_.Add({extent, true});
  return true;
}

uint64_t Census::Used(Resource resource) {
  const std::vector<Uverbs> files = contexts_.Files().value_or(std::vector<Uverbs>());
  if (resource == Resource::kContext) return files.size();
  uint64_t objects = 0;
  std::vector<Extent> extents;
  for (const Uverbs& file : files) {
    if (resource == Resource::kPinnedBytes) {
      AddRegions(file, extents);
    } else {
      objects += file.List(ObjectOf(resource)).value_or(std::vector<uint32_t>()).size();
    }
  }
  Regions regions;
  for (const Extent& extent : extents) regions.Add({extent, true});
  return resource == Resource::kPinnedBytes ? regions.bytes() : objects;
}

}  // namespace rdmashim::broker
