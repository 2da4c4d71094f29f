// Judges a container's mounts by the file systems that they bring in, however they are spelt.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace rdmashim::oci {

// Makes read-only whatever controls a device or the kernel, and masks `hidden_folders` of /sys and
// the brokers' folders wherever the container would see them.
absl::Status GuardMounts(nlohmann::json& spec, const std::vector<std::string>& hidden_folders,
                         bool own_cgroup_namespace);

// Whether a mount shows the host's processes, whose links in /proc lead to the host's own mounts.
bool BringsHostProcesses(const nlohmann::json& mount);

}  // namespace rdmashim::oci
