// Brokers' answers to `rdmashim status`, for people and for Prometheus.
#pragma once

#include <string>

#include "base/json.h"
#include "policy/layers.h"

namespace rdmashim::audit {

// From the top, as `status` and `check` give them.
Json LayersToJson(const policy::Layers& layers);

// A paragraph on one sandbox. Throws Json::exception if the answer is malformed.
std::string StatusText(const Json& sandbox);

// `sandboxes` are answers that StatusText has accepted.
std::string StatusMetrics(const Json& sandboxes);

}  // namespace rdmashim::audit
