#include "broker/ledger/regions.h"

#include <unistd.h>

#include <algorithm>

namespace rdmashim::broker {
namespace {

uint64_t PageSize() { return static_cast<uint64_t>(getpagesize()); }

}  // namespace

Region Region::Pinned(uint64_t start, uint64_t length) {
  const uint64_t page = PageSize();
  return {length, true, length != 0 && start % page + (length - 1) % page >= page};
}

Regions::Wide Regions::Cost(uint64_t length, const Group& group) {
  const Wide pages = (Wide{length} + PageSize() - 1) / PageSize();
  return (pages * group.pinned + group.straddling) * PageSize();
}

void Regions::Set(uint64_t length, Group& group, Group changed) {
  changed.pinned = std::min(changed.pinned, changed.count);
  changed.straddling = std::min(changed.straddling, changed.pinned);
  bytes_ = bytes_ - Cost(length, group) + Cost(length, changed);
  group = changed;
}

uint64_t Regions::BytesWith(const Region& region) const {
  if (groups_.size() >= kMostLengths && !groups_.contains(region.length)) return UINT64_MAX;
  return Saturate(bytes_ + Cost(region.length, {1, region.pinned, region.straddles}));
}

void Regions::Add(const Region& region) {
  if (region.length == 0) return;  // which is also what a driver that does not tell says
  Group& group = groups_[region.length];
  Set(region.length, group,
      {group.count + 1, group.pinned + (region.pinned ? 1 : 0),
       group.straddling + (region.straddles ? 1 : 0)});
}

void Regions::Remove(uint64_t length) {
  const auto found = groups_.find(length);
  if (found == groups_.end()) return;
  Group& group = found->second;
  Set(length, group, {group.count - 1, group.pinned, group.straddling});
  if (group.count == 0) groups_.erase(found);
}

bool Regions::LowerTo(const CountByLength& counts) {
  if (!std::ranges::all_of(counts,
                           [&](const auto& item) { return groups_.contains(item.first); })) {
    return false;
  }
  for (auto& [length, group] : groups_) {
    const auto found = counts.find(length);
    const uint64_t most = found == counts.end() ? 0 : found->second;
    Set(length, group, {std::min(group.count, most), group.pinned, group.straddling});
  }
  absl::erase_if(groups_, [](const auto& item) { return item.second.count == 0; });
  return true;
}

}  // namespace rdmashim::broker
