// A whole policy, as the broker and the command hold it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "policy/rules.h"
#include "verbs/schema.h"

namespace rdmashim::policy {

// Indexed by verbs::Resource. Absent: no limit.
using Limits = std::array<std::optional<uint64_t>, static_cast<size_t>(verbs::Resource::kCount)>;

// Default-constructed, it is the default policy.
struct Policy {
  uint32_t accepted = 0;                            // bits of kGuarantees
  std::optional<std::vector<std::string>> devices;  // names, globs, PCI addresses; absent: all
  Rules rules;
  Limits limits;
};

}  // namespace rdmashim::policy
