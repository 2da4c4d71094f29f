// A DEVX UMEM is made in the caller, and the kernel lists its handle without its size. So it is
// charged here until a new handle is found, which is then charged as the largest of these. That is
// exact unless threads register at the same moment.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>

namespace rdmashim::broker {

class UnsettledUmems {
 public:
  [[nodiscard]] uint64_t bytes() const { return std::min<Wide>(bytes_ + unseen_bytes_, kMost); }

  void Add(uint64_t size) {
    sizes_.insert(size);
    bytes_ += size;
  }

  // Returns the most bytes that a newly listed UMEM can have. In a context that was out of reach
  // during SetAside, it may be one of the UMEMs that were set aside.
  uint64_t Take(bool was_out_of_reach) {
    const uint64_t largest = sizes_.empty() ? 0 : *sizes_.rbegin();
    if (was_out_of_reach) return std::max(largest, largest_unseen_);
    if (!sizes_.empty()) bytes_ -= sizes_.extract(sizes_.begin()).value();
    return largest;
  }

  // Sets aside the UMEMs that no list has shown: they failed, or lie in a context that is out of
  // reach. They stay charged, and are no longer matched with new handles elsewhere.
  void SetAside() {
    if (!sizes_.empty()) largest_unseen_ = std::max(largest_unseen_, *sizes_.rbegin());
    unseen_bytes_ += bytes_;
    bytes_ = 0;
    sizes_.clear();
  }

 private:
  using Wide = unsigned __int128;
  static constexpr uint64_t kMost = uint64_t{1} << 62;

  std::multiset<uint64_t> sizes_;
  Wide bytes_ = 0;
  Wide unseen_bytes_ = 0;
  uint64_t largest_unseen_ = 0;
};

}  // namespace rdmashim::broker
