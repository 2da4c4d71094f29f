#include "oci/owner.h"

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/path.h"
#include "policy/policy_file.h"

namespace rdmashim::oci {

absl::StatusOr<Tenancy> Tenancy::Of(const OciSpec& spec, const RuntimeLine& line) {
  // containerd ends the runtime's root with its own namespace, and for Kubernetes it writes these
  // annotations last. Another engine may pass on whatever the tenant has put under their names.
  const std::string pod_id = spec.Annotation("io.kubernetes.cri.sandbox-id");
  if (BaseName(line.Last("root")) == "k8s.io" && !pod_id.empty()) {
    const std::string space = spec.Annotation("io.kubernetes.cri.sandbox-namespace");
    const std::string pod = spec.Annotation("io.kubernetes.cri.sandbox-name");
    return Tenancy{
        {{{"namespace", space}, {"pod", pod}},
         {absl::StrCat("pod:", space, "/", pod), "namespace:" + space, "pause:" + pod_id},
         absl::StrCat("`kubectl delete pod -n ", space, " ", pod, "`")},
        {"namespace/" + space},
        pod_id,
        spec.Annotation("io.kubernetes.cri.container-name")};
  }
  const std::string folder = absl::StrCat(policy::kTenantFolder, "/namespace");
  if (!spec.Annotation("io.kubernetes.pod.namespace").empty() && !ListFolder(folder).empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot confine this container: only containerd vouches for a pod's "
                     "namespace, so the files in ",
                     folder, " would not hold; use containerd, or put their rules in the ceiling"));
  }
  // As Docker and podman show their ids.
  constexpr size_t kFullId = 64;
  constexpr size_t kShortId = 12;
  const std::string id = line.id().substr(0, line.id().size() == kFullId ? kShortId : kFullId);
  return Tenancy{
      {{{"container", id}}, {}, absl::StrCat("its engine, as in `docker kill ", id, "`")}};
}

}  // namespace rdmashim::oci
