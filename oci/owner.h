// Whose a container is, as its engine says.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "oci/runtime_line.h"
#include "oci/spec.h"

namespace rdmashim::oci {

struct Owner {
  // An error if it has a tenant with a file, and the engine does not vouch for which.
  static absl::StatusOr<Owner> Of(const OciSpec& spec, const RuntimeLine& line);

  Json fields;  // some of control::kOwnerFields
  std::vector<std::string> tenants{};
  std::string pod_id{};  // the id of its pod's pause container; empty if it is in no pod
};

}  // namespace rdmashim::oci
