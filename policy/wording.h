// Needs and policies as text, and needs back from it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "policy/need.h"
#include "policy/policy.h"

namespace rdmashim::policy {

// "rdma.peers", "rdma.limits.qps".
std::string KeyOf(const Need& need);

// As it would be written under that key: "192.0.2.7", "lid:3", "rc", "true", "4MiB".
std::string ValueOf(const Need& need);

// The reverse of the two. The need borrows `value`.
std::optional<Need> ParseNeed(const std::string& key, const std::string& value);

// Why the policy does not allow the need, and what to change.
std::string Explain(const Policy& policy, const Need& need);

// What an author should know of a policy: what it turns off by itself, and where it does not hold.
std::vector<std::string> Notes(const Policy& policy);

}  // namespace rdmashim::policy
