// The server of the API by which `kubectl rdmashim` reaches the agents; see relay/messages.h.
#pragma once

#include "agent/kubernetes/api.h"
#include "agent/relay/fan_out.h"

namespace rdmashim::agent {

// What a node's own command may take, so that the answer comes within the API server's minute.
inline constexpr absl::Duration kLongestBehindApiServer = absl::Seconds(40);

// It takes requests only from the API server, which has authorised each by its path. `folder` has
// tls.crt and tls.key. It returns if it cannot go on, or if the cluster changes whom it is to
// trust.
absl::Status ServeCommands(Api& api, const FanOut& fan_out, int port, const std::string& folder);

}  // namespace rdmashim::agent
