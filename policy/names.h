// The words of the policy file, shared by its reader and by the messages that quote it.
#pragma once

#include <array>
#include <cstdint>

#include "verbs/schema.h"

namespace rdmashim::policy {

struct Word {
  verbs::Name<20> name;
  uint32_t value;
};

inline constexpr auto kRemoteRights = std::to_array<Word>({
    {"read", verbs::kAccessRemoteRead},
    {"write", verbs::kAccessRemoteWrite},
    {"atomic", verbs::kAccessRemoteAtomic},
});

// Guarantees that `accept` can do without.
inline constexpr uint32_t kHiddenNodes = 1U << 0;
inline constexpr auto kGuarantees = std::to_array<Word>({{"hidden_nodes", kHiddenNodes}});

inline constexpr auto kLimits = std::to_array<Word>({
    {"pds", static_cast<uint32_t>(verbs::Resource::kPd)},
});

constexpr const char* LimitName(verbs::Resource resource) {
  for (const Word& word : kLimits) {
    if (word.value == static_cast<uint32_t>(resource)) return word.name.c_str();
  }
  return "";
}

}  // namespace rdmashim::policy
