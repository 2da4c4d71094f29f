#include "broker/rdma/ledger/regions.h"

#include <unistd.h>

#include <algorithm>

namespace rdmashim::broker {
namespace {

uint64_t PageSize() { return static_cast<uint64_t>(getpagesize()); }

}  // namespace

bool Extent::Straddles() const {
  const uint64_t page = PageSize();
  return length != 0 && iova % page + (length - 1) % page >= page;
}

Regions::Wide Regions::Cost(uint64_t length, const Group& group) {
  const Wide pages = (Wide{length} + PageSize() - 1) / PageSize();
  return (pages * group.count + group.straddling) * PageSize();
}

void Regions::Set(uint64_t length, Group& group, Group changed) {
  changed.straddling = std::min(changed.straddling, changed.count);
  bytes_ = bytes_ - Cost(length, group) + Cost(length, changed);
  group.count = changed.count;
  group.straddling = changed.straddling;
}

uint64_t Regions::BytesWith(const Region& region) const {
  const bool known = region.pinned ? pinned_.contains(region.length)
                                   : unpinned_.contains(Place(region.length, region.iova));
  if (entries() >= kMostEntries && !known) return UINT64_MAX;
  return Saturate(bytes_ + (region.pinned ? Cost(region.length, {1, region.Straddles()}) : 0));
}

bool Regions::Knows(const Extent& extent) const {
  return pinned_.contains(extent.length) || unpinned_.contains({extent.length, extent.iova}) ||
         unpinned_.contains({extent.length, Region::kAnyIova});
}

void Regions::Add(const Region& region) {
  if (region.length == 0) return;  // which is also what a driver that does not tell says
  if (!region.pinned) {
    ++unpinned_[{region.length, region.iova}];
    return;
  }
  Group& group = pinned_[region.length];
  Set(region.length, group, {group.count + 1, group.straddling + (region.Straddles() ? 1 : 0)});
}

void Regions::Remove(const Extent& extent) {
  const auto found = pinned_.find(extent.length);
  for (const uint64_t iova : {extent.iova, Region::kAnyIova}) {
    const auto unpinned = unpinned_.find({extent.length, iova});
    if (unpinned == unpinned_.end()) continue;
    if (--unpinned->second == 0) unpinned_.erase(unpinned);
    if (found != pinned_.end()) found->second.alignment_unknown |= iova == Region::kAnyIova;
    return;
  }
  if (found == pinned_.end()) return;
  Group& group = found->second;
  const bool straddled = extent.Straddles() && group.straddling != 0 && !group.alignment_unknown;

  Set(extent.length, group, {group.count - 1, group.straddling - (straddled ? 1 : 0)});
  if (group.count == 0) pinned_.erase(found);
}

bool Regions::LowerTo(const std::vector<Extent>& present) {
  absl::flat_hash_map<uint64_t, Group> groups;
  absl::flat_hash_map<Place, uint64_t> places;
  for (const Extent& extent : present) {
    if (!Knows(extent)) return false;
    for (const uint64_t iova : {extent.iova, Region::kAnyIova}) {
      if (unpinned_.contains({extent.length, iova})) ++places[{extent.length, iova}];
    }
    Group& group = groups[extent.length];
    group = {group.count + 1, group.straddling + (extent.Straddles() ? 1 : 0)};
  }
  for (auto& [length, group] : pinned_) {
    const Group most = groups[length];
    Set(length, group,
        {std::min(group.count, most.count), std::min(group.straddling, most.straddling)});
  }
  for (auto& [place, count] : unpinned_) count = std::min(count, places[place]);
  absl::erase_if(pinned_, [](const auto& item) { return item.second.count == 0; });
  absl::erase_if(unpinned_, [](const auto& item) { return item.second == 0; });
  return true;
}

}  // namespace rdmashim::broker
