// What `helm uninstall` runs before it deletes the agents.
#pragma once

#include "absl/time/time.h"
#include "agent/kubernetes/api.h"

namespace rdmashim::agent {

// Changes nothing if a pod has the RuntimeClass. Otherwise it ends admission and deletes that
// class, on which each agent restores its node. It is an error if one has not done so within
// `patience`. Last it deletes the addresses' Leases, which are in the namespace `space`.
absl::Status UninstallFromCluster(Api& api, const std::string& space, absl::Duration patience,
                                  absl::Duration pause = absl::Seconds(3));

}  // namespace rdmashim::agent
