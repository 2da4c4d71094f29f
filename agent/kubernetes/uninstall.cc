#include "agent/kubernetes/uninstall.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "agent/leases/record.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

absl::Status CheckNoPods(Api& api, const char* state) {
  ASSIGN_OR_RETURN(const std::vector<std::string> pods, ConfinedPods(api, ""));
  if (pods.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      state, ", as these pods run under rdmashim: ", SomeOf(pods),
      "; set deny=none, take the label rdmashim.confine off their namespaces, replace them or let "
      "them end, and run `helm uninstall` again. Helm takes no upgrade before a `helm rollback`"));
}

absl::Status Delete(Api& api, const std::string& collection) {
  absl::Status status = api.Call("DELETE", absl::StrCat(collection, "/", kObjectName), {}).status();
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

absl::Status UninstallFromCluster(Api& api, const std::string& space, absl::Duration patience,
                                  absl::Duration pause) {
  const absl::Time deadline = absl::Now() + patience;
  RETURN_IF_ERROR(CheckNoPods(api, "nothing has been removed"));
  // Without the RuntimeClass, each of these would keep new pods from being made.
  for (const char* kind : {"validatingadmissionpolicybindings", "mutatingwebhookconfigurations"})
    RETURN_IF_ERROR(Delete(api, absl::StrCat("/apis/admissionregistration.k8s.io/v1/", kind)));
  absl::SleepFor(pause);  // for each API server to learn of it
  RETURN_IF_ERROR(CheckNoPods(api, "only admission has been ended"));
  RETURN_IF_ERROR(Delete(api, kRuntimeClasses));

  while (true) {
    absl::SleepFor(pause);
    std::vector<std::string> nodes;
    // The restart of a node's k3s is that of its API server too.
    absl::Status listed = api.ForEach(
        absl::StrCat("/api/v1/nodes?labelSelector=", kStateLabel),
        [&](const nlohmann::json& node) { nodes.push_back(node.at("metadata").at("name")); });
    if (listed.ok() && nodes.empty())
      listed = api.Call("DELETE", LeasePaths(space).Selected(kAddressLabel), {}).status();
    if (listed.ok() && nodes.empty()) return listed;
    if (absl::Now() < deadline) continue;
    RETURN_IF_ERROR(listed);
    return absl::DeadlineExceededError(absl::StrCat(
        "these nodes have not been restored: ", SomeOf(nodes),
        "; their agents' Events say why. Run `helm uninstall` again, or with --no-hooks to leave "
        "them as they are"));
  }
}

}  // namespace rdmashim::agent
