// What a changed policy refuses, and the sandbox has or can do all the same. Connections are in
// sweep.h.
#pragma once

#include <set>
#include <string>

#include "broker/state/change_plan.h"

namespace rdmashim::broker {

// Each says what, and the remedy.
using Leftovers = std::set<std::string>;

// The ways to a peer that go round the QP tables.
void AddUnseenTraffic(Resources& resources, const ChangePlan& plan, Leftovers& leftovers);
// For a cut of these peers.
void AddUnmatchedPeers(const ChangePlan& plan, const policy::Value& peers, Leftovers& leftovers);
// Rights, devices and GPUs that have been given, and what was settled at the start.
void AddGrants(Resources& resources, const ChangePlan& plan, Leftovers& leftovers);

}  // namespace rdmashim::broker
