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
    if (entries_.try_emplace(handle, Entry{resource, amount}).second) {
      used_[static_cast<size_t>(resource)] += amount;
    }
  }

  void Remove(uint32_t handle) {
    const auto removed = entries_.extract(handle);
    if (removed) used_[static_cast<size_t>(removed.mapped().resource)] -= removed.mapped().amount;
  }

 private:
  struct Entry {
    verbs::Resource resource;
    uint64_t amount;
  };

  absl::flat_hash_map<uint32_t, Entry> entries_;
  std::array<uint64_t, static_cast<size_t>(verbs::Resource::kCount)> used_{};
};

}  // namespace rdmashim::broker
