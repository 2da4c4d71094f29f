// Brokers' answers to `rdmashim status`, for people and for Prometheus.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/json.h"
#include "policy/layers.h"

namespace rdmashim::control {

// The fields that say whose a sandbox is. Each is a string, and is there only if it applies.
inline constexpr auto kOwnerFields =
    std::to_array({"job", "user", "namespace", "pod", "container"});

// From the top, as `status` and `check` give them.
Json LayersToJson(const policy::Layers& layers);

// Throws Json::exception if the answer is malformed. The rest take only those that are not.
void CheckStatus(const Json& sandbox);

// "job 7, user ann"; empty if it has no owner.
std::string OwnerText(const Json& sandbox);
// Each resource that it uses or has a limit on, and "3" or "3 of 8".
std::vector<std::pair<std::string, std::string>> UseTexts(const Json& sandbox);
// A line for each, the latest last.
std::vector<std::string> RecentRefusalTexts(const Json& sandbox);

// A paragraph on one sandbox.
std::string StatusText(const Json& sandbox);

// The same for one of DeadSandboxes.
std::string DeadSandboxText(const Json& sandbox);

std::string StatusMetrics(const Json& sandboxes, const Json& dead);

}  // namespace rdmashim::control
