// What the sandbox has ever been given, for telling what a tighter policy cannot take back.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "policy/need.h"

namespace rdmashim::broker {

// Thread-safe.
class Given {
 public:
  void Note(const policy::Need& need) { bits_[static_cast<size_t>(need.key)] |= BitsOf(need); }
  [[nodiscard]] bool Has(const policy::Need& need) const {
    return (Under(need.key) & BitsOf(need)) != 0;
  }
  // The bits of all that has been given under `key`. For a key of words they are the words' values.
  [[nodiscard]] uint64_t Under(policy::Key key) const { return bits_[static_cast<size_t>(key)]; }

  // An XRC target QP that is opened by its number outlives the handle that connected it.
  std::atomic<bool> opened_qp = false;
  // No command that DEVX takes stops a DC target.
  std::atomic<bool> made_dct = false;
  // The path rules that an `apply` has changed. Address handles outlast any number of those.
  std::array<std::atomic<bool>, policy::kKeyCount> changed_keys{};

 private:
  static uint64_t BitsOf(const policy::Need& need) {
    const bool words = policy::RowOf(need.key).syntax.type == policy::Type::kWords;
    return words ? need.value : uint64_t{1} << std::min<uint64_t>(need.value, 63);
  }

  std::array<std::atomic<uint64_t>, policy::kKeyCount> bits_{};
};

}  // namespace rdmashim::broker
