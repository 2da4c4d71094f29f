// What the broker tells `rdmashim status`, `connections` and `top`.
#pragma once

#include <vector>

#include "absl/time/time.h"
#include "audit/connection.h"
#include "broker/sandbox.h"

namespace rdmashim::broker {

Json StatusOf(Sandbox& sandbox);

// It takes about as long as `interval`, if there is a connection whose traffic can be measured.
std::vector<audit::Connection> ConnectionsOf(Sandbox& sandbox, absl::Duration interval);

}  // namespace rdmashim::broker
