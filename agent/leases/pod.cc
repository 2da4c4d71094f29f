#include "agent/leases/pod.h"

#include <array>

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {
namespace {

struct JobKind {
  const char* name;
  const char* label;
  const char* second_label = "";  // where jobs of several kinds may have one name
};

// The first that a pod has counts. So a kind comes before those that it is made of, and a UID
// before a name, which a later job may have again.
constexpr auto kJobKinds = std::to_array<JobKind>({
    {"JobSet", "jobset.sigs.k8s.io/jobset-uid"},
    {"JobSet", "jobset.sigs.k8s.io/jobset-name"},
    {"LeaderWorkerSet", "leaderworkerset.sigs.k8s.io/group-key"},
    {"Kubeflow", "training.kubeflow.org/job-name", "training.kubeflow.org/operator-name"},
    {"RayCluster", "ray.io/cluster"},
    {"Volcano", "volcano.sh/job-name"},
    {"Job", "batch.kubernetes.io/controller-uid"},
    {"Job", "batch.kubernetes.io/job-name"},
});

}  // namespace

std::optional<Pod> Pod::Of(const nlohmann::json& object) {
  Pod pod = {TextAt(object, {"metadata", "uid"}), TextAt(object, {"spec", "nodeName"})};
  if (pod.uid.empty()) return std::nullopt;
  size_t bytes = 0;
  for (const auto& label : MemberAt(object, {"metadata", "labels"}).items())
    bytes += label.key().size() + (pod.labels[label.key()] = TextAt(label.value(), {})).size();
  pod.has_too_many_labels = bytes > kMostLabelBytes;
  if (pod.has_too_many_labels) pod.labels.clear();
  const std::string phase = TextAt(object, {"status", "phase"});
  pod.has_finished = phase == "Succeeded" || phase == "Failed";
  return pod;
}

std::string Pod::Job(const std::string& space) const {
  for (const JobKind& kind : kJobKinds) {
    const auto first = labels.find(kind.label);
    if (first == labels.end() || first->second.empty()) continue;
    const auto second = labels.find(kind.second_label);
    return absl::StrCat(space, "/", kind.name, "/", first->second,
                        second == labels.end() ? "" : "/" + second->second);
  }
  return absl::StrCat(space, "/Pod/", uid);
}

void GetPod(AsyncApi& api, const std::string& space, const std::string& name, Done<Pod> done) {
  api.Call("GET", absl::StrCat("/api/v1/namespaces/", space, "/pods/", name), {},
           [done = std::move(done)](const absl::StatusOr<nlohmann::json>& object) {
             if (!object.ok()) return done(object.status());
             const std::optional<Pod> pod = Pod::Of(*object);
             pod ? done(*pod) : done(absl::UnavailableError("the API server's answer is no pod"));
           });
}

}  // namespace rdmashim::agent
