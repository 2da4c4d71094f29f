// Defaults that follow from a file's rules. A rule must hold when every other key is left out, so
// each key that would undo it then takes the value under which it holds.
#pragma once

#include <optional>

#include "policy/policy.h"

namespace rdmashim::policy {

// The first rule that the file has, and that `key` undoes at its usual default.
std::optional<Key> RuleUndoneBy(Key key, const Policy& policy);

// Changes only keys that the file leaves out.
void ApplyImpliedDefaults(Policy& policy);

}  // namespace rdmashim::policy
