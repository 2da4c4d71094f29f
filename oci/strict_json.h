// Reads JSON that the real runtime will read too, and refuses what the two could read differently.
//
// runc takes a key in any letter case, and merges one that is repeated. crun takes the first of a
// repeated key, and ends a string at a NUL. Any of these could show the runtime a device that the
// wrapper did not see.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"

namespace rdmashim::oci {

// For a spec, the process of an `exec`, or the resources of an `update`. Throws
// nlohmann::json::exception if it is no JSON.
absl::StatusOr<nlohmann::json> ParseStrictly(const std::string& text);

}  // namespace rdmashim::oci
