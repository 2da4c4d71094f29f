// What the node's agent and its other brokers ask of a sandbox; see control/peers.h.
#pragma once

#include "broker/state/sandbox.h"
#include "control/peers.h"

namespace rdmashim::broker {

control::Announcement AnnouncementOf(Sandbox& sandbox);

// An error says which connection could not be ended.
absl::Status SetPeers(Sandbox& sandbox, const control::SetPeers& update);
absl::Status YieldHold(Sandbox& sandbox, const control::Yield& request);

bool HasQp(Sandbox& sandbox, const control::HasQp& request);

}  // namespace rdmashim::broker
