// What one context has made with DEVX. The kernel lists such handles, but tells neither an object's
// kind nor a UMEM's size.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "verbs/schema.h"

namespace rdmashim::broker {

class DevxObjects {
 public:
  [[nodiscard]] uint64_t Used(verbs::Resource resource) const {
    return used_[static_cast<size_t>(resource)];
  }

  void Add(uint32_t handle, verbs::Resource resource, uint64_t amount = 1) {
    if (entries_
            .try_emplace({resource == verbs::Resource::kPinnedBytes, handle},
                         Entry{resource, amount})
            .second) {
      used_[static_cast<size_t>(resource)] += amount;
    }
  }

  [[nodiscard]] bool HasUmem(uint32_t handle) const { return entries_.contains({true, handle}); }

  void Remove(uint32_t handle, bool is_umem) {
    const auto removed = entries_.extract(std::pair(is_umem, handle));
    if (removed) used_[static_cast<size_t>(removed.mapped().resource)] -= removed.mapped().amount;
  }

  bool was_out_of_reach = false;  // see UnsettledUmems

 private:
  struct Entry {
    verbs::Resource resource;
    uint64_t amount;
  };

  // UMEMs are apart, as one may get an object's handle before the end of that has been noted.
  absl::flat_hash_map<std::pair<bool, uint32_t>, Entry> entries_;
  std::array<uint64_t, static_cast<size_t>(verbs::Resource::kCount)> used_{};
};

// A DEVX UMEM is made in the caller, and the kernel lists its handle without its size. So it is
// charged here until a new handle is found, which is then charged as the largest of these. That is
// exact unless threads register at the same moment.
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
