// An upper bound on the memory that the sandbox's regions pin.
//
// The kernel tells a region's length, but not whether it is pinned: an on-demand region
// is not. So regions are counted by length, and of those with one length the ones that remain are
// taken to be the costliest. Destroying a region that was never charged then refunds nothing.
#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"

namespace rdmashim::broker {

struct Region {
  uint64_t length = 0;
  bool pinned = false;
  bool straddles = false;  // its start is such that it touches one page more than its length needs

  static Region Pinned(uint64_t start, uint64_t length);
};

class Regions {
 public:
  using CountByLength = absl::flat_hash_map<uint64_t, uint64_t>;  // how many have each length

  [[nodiscard]] uint64_t bytes() const { return Saturate(bytes_); }
  [[nodiscard]] size_t lengths() const { return groups_.size(); }

  // What bytes() would be after Add. A length beyond so many different ones is over any limit.
  static constexpr size_t kMostLengths = size_t{1} << 18;
  [[nodiscard]] uint64_t BytesWith(const Region& region) const;

  void Add(const Region& region);
  void Remove(uint64_t length);

  // No more regions exist than these. Returns false, and changes nothing, if `counts` has a length
  // that was never added: that driver does not report lengths truly.
  bool LowerTo(const CountByLength& counts);

 private:
  using Wide = unsigned __int128;

  struct Group {
    uint64_t count = 0;
    uint64_t pinned = 0;
    uint64_t straddling = 0;
  };

  static uint64_t Saturate(Wide bytes) { return bytes > UINT64_MAX ? UINT64_MAX : bytes; }
  static Wide Cost(uint64_t length, const Group& group);
  void Set(uint64_t length, Group& group, Group changed);

  absl::flat_hash_map<uint64_t, Group> groups_;
  Wide bytes_ = 0;
};

}  // namespace rdmashim::broker
