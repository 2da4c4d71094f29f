// An upper bound on the memory that the sandbox's regions pin.
//
// The kernel tells a region's length and I/O address, but not whether it is pinned: an on-demand
// region is not. So those that pin nothing are remembered by both numbers. Where one has a pinned
// twin, the first of the two to go is taken for the free one, and so refunds nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "broker/rdma/uverbs/extent.h"

namespace rdmashim::broker {

struct Region : Extent {
  // For one that pins nothing, and whose I/O address is the driver's to choose.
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

  // No more regions exist than these. Returns false, and changes nothing, if one has a length
  // that was never added: that driver does not report lengths truly.
  bool LowerTo(const std::vector<Extent>& present);

 private:
  using Wide = unsigned __int128;
  using Place = std::pair<uint64_t, uint64_t>;  // a length and an I/O address
  struct Group {
    uint64_t count = 0;
    uint64_t straddling = 0;
    bool unsure = false;  // one of any alignment may have gone in place of a region with kAnyIova
  };

  static uint64_t Saturate(Wide bytes) { return bytes > UINT64_MAX ? UINT64_MAX : bytes; }
  static Wide Cost(uint64_t length, const Group& group);
  void Set(uint64_t length, Group& group, Group changed);

  absl::flat_hash_map<uint64_t, Group> pinned_;    // by length
  absl::flat_hash_map<Place, uint64_t> unpinned_;  // how many
  Wide bytes_ = 0;
};

}  // namespace rdmashim::broker
