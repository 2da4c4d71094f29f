// The Kubernetes API, and the names that the agent shares with the Helm chart.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace rdmashim::agent {

// Of the RuntimeClass, and of each of the chart's other objects that the agent knows of.
inline constexpr const char* kObjectName = "rdmashim";
inline constexpr const char* kRuntimeClasses = "/apis/node.k8s.io/v1/runtimeclasses";
// A node has it for as long as the agent has anything there. The RuntimeClass selects "ready".
inline constexpr const char* kStateLabel = "rdmashim.state";

class Api {
 public:
  virtual ~Api() = default;

  // A PATCH is a merge patch. 403 is PermissionDenied, 404 NotFound, 410 OutOfRange and 429
  // ResourceExhausted. 409 is AlreadyExists, or Aborted if the object has changed since it was
  // read.
  virtual absl::StatusOr<nlohmann::json> Call(const std::string& method, const std::string& path,
                                              const nlohmann::json& body) = 0;

  absl::StatusOr<nlohmann::json> Get(const std::string& path) { return Call("GET", path, {}); }

  // Reads a list a page at a time. `path` has a query already.
  absl::Status ForEach(const std::string& path,
                       absl::FunctionRef<void(const nlohmann::json& item)> visit);
};

// Each pod that has the RuntimeClass and has not finished, as NAMESPACE/NAME. With an empty `node`,
// those of the whole cluster.
absl::StatusOr<std::vector<std::string>> ConfinedPods(Api& api, const std::string& node);

// The first few names, and how many more there are.
std::string SomeOf(const std::vector<std::string>& names);

// Whether a namespace could have this name or, `with_dots`, a pod.
bool IsDnsName(const std::string& name, bool with_dots);

}  // namespace rdmashim::agent
