// Brokers' answers to `rdmashim status`, for people and for Prometheus.
#pragma once

#include <string>

#include <array>
#include "base/json.h"
#include "policy/layers.h"

namespace rdmashim::audit {

// The fields that say whose a sandbox is. Each is a string, and is there only if it applies.
inline constexpr auto kOwnerFields =
    std::to_array({"job", "user", "namespace", "pod", "container"});

// From the top, as `status` and `check` give them.
Json LayersToJson(const policy::Layers& layers);

// A paragraph on one sandbox. Throws Json::exception if the answer is malformed.
std::string StatusText(const Json& sandbox);

// The same for one of DeadSandboxes.
std::string DeadSandboxText(const Json& sandbox);

// `sandboxes` are answers that StatusText has accepted.
std::string StatusMetrics(const Json& sandboxes, const Json& dead);

}  // namespace rdmashim::audit
