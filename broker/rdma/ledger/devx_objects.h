// What one context has made with DEVX. The kernel lists such handles, but tells neither an object's
// kind nor a UMEM's size.
#pragma once

#include <array>
#include <cstdint>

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

}  // namespace rdmashim::broker
