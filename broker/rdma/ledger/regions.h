// An upper bound on the memory that the sandbox's regions pin.
//
// The kernel tells a region's length and I/O address, but not whether it is pinned: an on-demand
// region is not. So those that pin nothing are remembered by both numbers. If a pinned region has
// the same two, the first of them to go is taken for the unpinned one, and so refunds nothing.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "broker/rdma/uverbs/uverbs.h"

namespace rdmashim::broker {

struct Region : Extent {
  // The `iova` of an unpinned region whose I/O address the driver chooses.
  static constexpr uint64_t kAnyIova = UINT64_MAX;

  bool pinned = false;
};

class Regions {
 public:
  [[nodiscard]] uint64_t bytes() const { return Saturate(bytes_); }
  [[nodiscard]] size_t entries() const { return pinned_.size() + unpinned_.size(); }
  // What bytes() would be after Add. A region that needs more entries is over any limit.
  static constexpr size_t kMostEntries = size_t{1} << 18;
  [[nodiscard]] uint64_t BytesWith(const Region& region) const;

  // Whether a region like this one has been added, and is still counted.
  [[nodiscard]] bool Knows(const Extent& extent) const;

  void Add(const Region& region);
  void Remove(const Extent& extent);

  // Lowers the bound, given that no regions exist but `present`. Returns false, and changes
  // nothing, if one has a length that was never added, which shows that its driver misreports
  // lengths.
  bool LowerTo(const std::vector<Extent>& present);

 private:
  using Wide = unsigned __int128;
  using Place = std::pair<uint64_t, uint64_t>;  // a length and an I/O address
  struct Group {
    uint64_t count = 0;
    uint64_t straddling = 0;
    // A removal that was credited to an unpinned region with kAnyIova may have been one of these,
    // of either alignment. Later removals then leave `straddling` alone.
    bool alignment_unknown = false;
  };

  static uint64_t Saturate(Wide bytes) { return bytes > UINT64_MAX ? UINT64_MAX : bytes; }
  static Wide Cost(uint64_t length, const Group& group);
  void Set(uint64_t length, Group& group, Group changed);

  absl::flat_hash_map<uint64_t, Group> pinned_;    // by length
  absl::flat_hash_map<Place, uint64_t> unpinned_;  // how many
  Wide bytes_ = 0;
};

}  // namespace rdmashim::broker
