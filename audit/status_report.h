// Brokers' answers to `rdmashim status`, for people and for Prometheus.
#pragma once

#include <string>

#include "base/json.h"

namespace rdmashim::audit {

// A paragraph on one sandbox. Throws Json::exception if the answer is malformed.
std::string StatusText(const Json& sandbox);

// `sandboxes` are answers that StatusText has accepted.
std::string StatusMetrics(const Json& sandboxes);

}  // namespace rdmashim::audit
