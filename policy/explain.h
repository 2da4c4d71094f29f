// What rdmashim tells people about a policy.
#pragma once

#include <string>
#include <vector>

#include "policy/need.h"
#include "policy/policy.h"

namespace rdmashim::policy {

// Why the policy does not allow the need, and what to change.
std::string Explain(const Policy& policy, const Need& need);

// What an author should know of a policy: what it turns off by itself, and where it does not hold.
std::vector<std::string> Notes(const Policy& policy);

}  // namespace rdmashim::policy
