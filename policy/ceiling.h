// The site's ceiling: a policy that no other exceeds.
#pragma once

#include "policy/policy.h"

namespace rdmashim::policy {

inline constexpr const char* kCeilingPath = "/etc/rdmashim/policy.toml";

// Afterwards `policy` allows only what both did.
void Narrow(Policy& policy, Policy ceiling);

}  // namespace rdmashim::policy
