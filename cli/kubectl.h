// `kubectl rdmashim`, which reaches the agents through the API server. kubectl itself makes the
// calls, so that every kubeconfig and way to log in works as it does elsewhere.
#pragma once

#include <string>
#include <vector>

#include "cli/cluster.h"

namespace rdmashim::cli {

// The name under which this program is kubectl's plug-in.
inline constexpr const char* kPluginName = "kubectl-rdmashim";

struct KubectlOptions {
  std::vector<std::string> flags;  // kubectl's own, such as --context=NAME
  std::string space;
  bool all_namespaces = false;
};

Road RoadThroughKubectl(KubectlOptions options);

}  // namespace rdmashim::cli
