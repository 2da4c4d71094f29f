#pragma once

#include "broker/state/change_plan.h"
#include "control/messages.h"

namespace rdmashim::broker {

// A NIC keeps a connection's path, so a change of [rdma.set] reaches only later ones. This names
// those that the new settings would have given another, each with the first such key as its `rule`.
void AddOldPaths(Resources& resources, const ChangePlan& plan, control::Changed& changed);

}  // namespace rdmashim::broker
