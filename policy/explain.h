// What rdmashim tells people about a policy.
#pragma once

#include <string>
#include <vector>

#include "policy/layers.h"
#include "policy/need.h"

namespace rdmashim::policy {

// Why the layers do not allow the need, in which file, and what to change.
std::string Explain(const Layers& layers, const Need& need);

// What an author should know of a policy: what it turns off by itself, and where it does not hold.
std::vector<std::string> Notes(const Layers& layers);

}  // namespace rdmashim::policy
