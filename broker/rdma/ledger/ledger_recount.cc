// The ledger's part that reads the kernel's lists. That takes a system call for each region, so the
// mutex is not held meanwhile.
//
// An object that exists at the end has either been there throughout, and so was listed, or was made
// under one of Reading::charges. Their sum is therefore an upper bound, as the running count is,
// and the lower of the two is kept. An object whose destroy is under way is added too, for its
// refund.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "broker/rdma/ledger/ledger.h"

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
    {Resource::kPinnedBytes, UVERBS_OBJECT_MR},
});

uint16_t ObjectOf(Resource resource) {
  return std::ranges::find(kObjects, resource, &std::pair<Resource, uint16_t>::first)->second;
}

Resource ListedAs(Resource resource) {
  return resource == Resource::kPinnedBytes ? Resource::kMr : resource;
}

Regions AllPinned(const std::vector<Extent>& extents) {
  Regions regions;
  for (const Extent& extent : extents) regions.Add({extent, true});
  return regions;
}

}  // namespace

Ledger::Listing Ledger::List(Resource resource, std::span<const ContextFile> files) {
  Listing found;
  for (const ContextFile& file : files) {
    const std::optional<std::vector<uint32_t>> handles = file.List(ObjectOf(resource));
    found.complete &= handles.has_value();
    if (!handles) continue;
    found.objects += handles->size();
    if (resource != Resource::kPinnedBytes) continue;
    for (const uint32_t handle : *handles) {
      Extent extent;
      const Result result = MeasureRegion(file, handle, extent);
      if (result == 0) found.regions.push_back(extent);
      found.complete &= result == 0 || result == -ENOENT || result == -EINVAL;
    }
  }
  return found;
}

Ledger::Listing Ledger::Read(Reading& reading) {
  readings_.push_back(&reading);
  const absl::Cleanup end = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::erase(readings_, &reading);
    reading.files.clear();
    reading_ended_.NotifyAll();
  };
  const MutexUnlock unlocked(mutex_);
  const MayBlock listing;
  return List(reading.resource, reading.files);
}

bool Ledger::MustWait(const Cost& cost) const {
  return std::ranges::any_of(readings_, [&](const Reading* reading) {
    // A region is off the lists while it is remade.
    if (cost.replaces && ListedAs(reading->resource) == Resource::kMr) return true;
    return reading->stops_charges && cost.object == ListedAs(reading->resource);
  });
}

std::optional<uint64_t> Ledger::Recount(Resource resource, bool stop_charges) {
  Await(reading_ended_, mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ranges::count(readings_, resource, &Reading::resource) == 0;
  });
  // Forget exited threads before the lists are read. If one made its object and exited after the
  // read, the object would be neither listed nor in flight.
  ForgetGoneThreads();
  contexts_.Reap();
  if (resource == Resource::kPinnedBytes) FindUmems();
  Reading reading = {resource, {}, stop_charges};
  for (const PendingCharge& charge : in_flight_) reading.charges.push_back(charge.cost);
  const size_t early_charges = reading.charges.size();
  const Resource object = ListedAs(resource);
  if (object == Resource::kMr && std::ranges::any_of(reading.charges, &Cost::replaces))
    return std::nullopt;

  const size_t index = Index(resource);
  Listing found = {.objects = 0, .regions = {}, .complete = false};
  const uint64_t times_set_stale = times_set_stale_;
  if (resource == Resource::kContext) {
    if (const std::optional<uint64_t> count = contexts_.Count()) found = {*count, {}, true};
  } else if (std::optional<std::vector<ContextFile>> files = contexts_.Files()) {
    reading.files = *std::move(files);
    found = Read(reading);
  }
  const std::optional<uint64_t> overcount =
      found.complete ? ApplyRecount(reading, early_charges, std::move(found)) : std::nullopt;
  if (!overcount) return overcount;
  stale_[index] =
      !reading.charges.empty() || !destroys_.empty() || times_set_stale != times_set_stale_;
  if (std::ranges::count(reading.charges, object, &Cost::uncounted) == 0)
    needs_first_count_.reset(index);
  return overcount;
}

std::optional<uint64_t> Ledger::ApplyRecount(const Reading& reading, size_t early_charges,
                                             Listing found) {
  const Resource resource = reading.resource;
  const std::span early = std::span(reading.charges).first(early_charges);
  const std::span late = std::span(reading.charges).subspan(early_charges);
  const bool first_count = needs_first_count_[Index(resource)];
  if (resource != Resource::kPinnedBytes) {
    const auto count = [&](const auto& range, auto kind) {
      return static_cast<uint64_t>(std::ranges::count(range, resource, kind));
    };
    const uint64_t least = found.objects + count(early, &Cost::object);
    const uint64_t more = count(late, &Cost::object) + count(destroys_, &Destroy::resource);
    uint64_t& bound = objects_[Index(resource)];
    bound = std::min(first_count ? UINT64_MAX : bound, least + more);
    return bound - std::min(bound, least);
  }

  std::vector<Extent>& present = found.regions;
  const auto add = [&](std::span<const Cost> charges) {
    for (const Cost& cost : charges) {
      if (cost.region && cost.region->length != 0) present.push_back(*cost.region);
    }
    // Leave out the regions that were refunded during the reading. LowerTo would take their unknown
    // lengths for a driver that misreports lengths, and give up.
    std::erase_if(present, [&](const Extent& extent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !first_count && reading.refunded_lengths.contains(extent.length) &&
             !regions_.Knows(extent);
    });
  };
  const auto lower = [&](Regions& regions) {
    if (first_count)
      regions = AllPinned(present);  // the kernel does not say which regions pin nothing
    return first_count || regions.LowerTo(present);
  };
  add(early);
  std::optional<Regions> least;
  if (!late.empty() || !destroys_.empty()) {
    if (!lower(least.emplace(regions_))) return std::nullopt;
    for (const Destroy& destroy : destroys_) {
      if (destroy.extent) present.push_back(*destroy.extent);
    }
    add(late);
  }
  if (!lower(regions_)) return std::nullopt;
  return least ? regions_.bytes() - least->bytes() : 0;
}

bool Ledger::CatchUp() {
  const MutexLock lock(mutex_);
  bool complete = true;
  for (size_t i = 0; i < kResources; ++i) {
    if (needs_first_count_[i]) complete &= Recount(static_cast<Resource>(i)).has_value();
  }
  return complete;
}

uint64_t Ledger::Used(Resource resource) {
  const MutexLock lock(mutex_);
  const bool pinned = resource == Resource::kPinnedBytes;
  if (Counts(resource)) {
    Recount(resource);
    return LevelWith({}, resource) - (pinned ? 0 : 1);
  }
  contexts_.Reap();
  if (pinned) FindUmems();
  Reading reading = {resource, contexts_.ReachableFiles()};
  const Listing found = Read(reading);
  return DevxLevel(resource) + (pinned ? AllPinned(found.regions).bytes() : found.objects);
}

// Lists a context's objects, and returns a function that refunds them once it has gone. Nothing
// else can refund them while the broker has no file of it, and this needs no recount.
std::function<void()> Ledger::PrepareRefund(const ContextFile& file) {
  std::vector<std::pair<Resource, Listing>> held = {{Resource::kContext, {1, {}, true}}};
  for (const auto& [resource, object] : kObjects) {
    if (!Counts(resource)) continue;
    Reading reading = {resource, {file}};
    held.emplace_back(resource, Read(reading));
  }
  return [this, held]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const auto& [resource, found] : held) Deduct(resource, found.objects, found.regions);
  };
}

}  // namespace rdmashim::broker
