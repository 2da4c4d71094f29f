#include "oci/create.h"

#include <fcntl.h>

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "audit/destination.h"
#include "base/capabilities.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "broker/daemon.h"
#include "control/join.h"
#include "control/state_folders.h"
#include "grant/other_nodes.h"
#include "oci/bundle.h"
#include "oci/owner.h"
#include "oci/spec.h"
#include "oci/state.h"

namespace rdmashim::oci {
namespace {

namespace fs = std::filesystem;

// musl's loader cannot load the shim, so no program in such an image would start.
absl::Status CheckImage(const std::string& root) {
  const UniqueFd folder(open(root.c_str(), O_PATH | O_CLOEXEC));
  const auto has = [&](const char* path) {
    return static_cast<bool>(OpenInRoot(folder.get(), path, O_PATH));
  };
  if (!has("etc/ld.so.cache") &&
      (has("lib/ld-musl-x86_64.so.1") || has("lib/ld-musl-aarch64.so.1"))) {
    return absl::FailedPreconditionError(
        "cannot confine this container: its image uses musl; use one with glibc 2.28 or later");
  }
  return absl::OkStatus();
}

// The runtime's standard streams become the container's, unless that gets a terminal. The engine
// then reads them to their end, and would wait for the broker.
absl::Status CheckLog(const std::string& file, const OciSpec& spec) {
  if (!spec.HasTerminal() || !audit::Destination::IsInherited(file)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "audit.file cannot be ", file,
      " for a container with a terminal; start it without one, or log to a file or to syslog"));
}

// The runtime itself runs under the filter, so the container and each of its hooks inherit it. The
// container's own profile is a second filter on top, and the kernel applies the stricter of the
// two. `pod` is the state folder of the pause container, if this is a later container of a pod.
absl::Status JoinBroker(const UniqueFd& link, const control::Container& container,
                        const std::string& pod, bool has_devices, OciSpec& spec) {
  const char* const if_silent =
      pod.empty() ? "the container's broker died as it started"
                  : "the pod's broker has died; delete the pod, and start it again";
  control::Frame frame;
  control::SendMessage(link.get(), container);
  if (!control::Receive(link.get(), frame)) return absl::UnavailableError(if_silent);
  ASSIGN_OR_RETURN(const control::Message answer, control::ReceiveMessage(link.get(), frame));
  const auto& plan = std::get<control::Plan>(answer);
  for (const std::string& warning : plan.warnings) Log(LogLevel::kInfo, warning);
  RETURN_IF_ERROR(CheckLog(plan.audit_file, spec));
  RETURN_IF_ERROR(WriteBundle(container.folder, plan,
                              pod.empty() ? plan.installed_shim : ShimIn(pod), has_devices, spec));

  std::optional<audit::Destination> stream;
  if (audit::Destination::IsInherited(plan.audit_file)) {
    ASSIGN_OR_RETURN(stream, audit::Destination::Open(plan.audit_file));
  }
  control::Send(link.get(), control::Kind::kJoin, {}, stream ? stream->fd() : -1);
  Text error;
  control::Joiner joiner(link.get(), if_silent, error);
  control::Offer offer;
  return joiner.ReceiveOffer(offer) && joiner.Accept(offer) ? absl::OkStatus()
                                                            : absl::UnavailableError(error.c_str());
}

// A pod's pause container starts the pod's broker, and each later container joins that. The hook
// that WriteBundle adds then sends kBegin.
absl::Status Confine(RuntimeLine& line, const Tenancy& tenancy, control::Container container,
                     bool has_devices, OciSpec& spec) {
  const std::string root = line.Last("root");
  const bool is_first = tenancy.pod_id.empty() || tenancy.pod_id == line.id();
  const std::string pod = is_first ? "" : FolderOfPod(tenancy.pod_id, root);
  if (!is_first && pod.empty()) {
    return absl::FailedPreconditionError(
        "the pod has no broker, as it began before this node had rdmashim or a device; delete the "
        "pod, and start it again");
  }
  UniqueFd link = is_first ? UniqueFd() : CallBrokerOf(pod, line);
  UniqueFd lock;
  ASSIGN_OR_RETURN(container.folder, MakeStateFolder(line.id(), root, lock));
  absl::Cleanup remove = [&] { control::RemoveFolder(container.folder); };
  if (is_first) {
    const bool of_pod = !tenancy.pod_id.empty();
    ASSIGN_OR_RETURN(
        link, broker::StartDaemon(
                  {.deployment = of_pod ? broker::kPod : broker::kContainer,
                   .sources = {.tenants = tenancy.tenants},
                   .ownership = tenancy.ownership,
                   .capabilities = of_pod ? broker::kCommandCapabilities : spec.Capabilities()}));
  }
  if (!tenancy.pod_id.empty()) RETURN_IF_ERROR(MarkAsInPod(container.folder));
  RETURN_IF_ERROR(JoinBroker(link, container, pod, has_devices, spec));
  std::move(remove).Cancel();
  line.Remove("config");
  line.Set("bundle", container.folder);
  return absl::OkStatus();
}

absl::Status CheckLine(const RuntimeLine& line) {
  if (line.subcommand() == "restore") {
    return absl::FailedPreconditionError(
        "cannot confine a container that is restored; use create or run");
  }
  if (getenv("RDMASHIM_POLICY") != nullptr) {
    return absl::InvalidArgumentError(
        "RDMASHIM_POLICY chooses nothing for a container; unset it, and give "
        "--rdmashim-policy=NAME or the annotation rdmashim.policy");
  }
  if (geteuid() != 0 || (EffectiveCapabilities() & CapabilityBit(CAP_SYS_ADMIN)) == 0) {
    return absl::FailedPreconditionError(
        "cannot confine a rootless container, which has no device cgroup; run the engine as "
        "root, or make `rdmashim run --` the entrypoint");
  }
  return line.known();
}

// A container that goes on unconfined would otherwise hide a name that is wrong.
absl::Status CheckPolicyNames(const std::vector<std::string>& names) {
  if (names.empty()) return absl::OkStatus();
  const absl::StatusOr<policy::PolicyFiles> site = policy::LoadPolicy({});
  return site.ok() ? policy::WithNamedPolicies(*site, names).status() : site.status();
}

// Such a container is confined even if it has no node that a broker would open.
bool HasShutNode(const OciSpec& spec, const std::vector<std::string>& names,
                 const Tenancy& tenancy) {
  const std::string devices = ReadWholeFile("/proc/devices").value_or("");
  const auto has_any_of = [&](std::span<const host::OtherDriver> drivers) {
    Host others = {host::AllNodes(), {}};
    for (const host::OtherDriver& driver : drivers)
      std::ranges::copy(confine::NodePatterns(devices, driver), std::back_inserter(others.guarded));
    return spec.HasDevices(others);
  };
  if (!has_any_of(host::kOtherDrivers)) return false;
  absl::StatusOr<policy::PolicyFiles> policy = policy::LoadPolicy({.tenants = tenancy.tenants});
  if (policy.ok()) policy = policy::WithNamedPolicies(*std::move(policy), names);
  // A file that cannot be read may be meant to shut it.
  return !policy.ok() || has_any_of(grant::ShutDrivers(policy->layers));
}

absl::StatusOr<bool> Prepare(RuntimeLine& line, OciSpec& spec) {
  const std::string runtime = RealRuntime();
  if (!IsPlainRuntime(runtime) && spec.AsksForGpus()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot confine this container: it asks for GPUs, which ", runtime,
                     " could add after rdmashim has looked; have NVIDIA's runtime call "
                     "rdmashim-runtime, and that call runc"));
  }
  std::vector<std::string> names = line.policies();
  if (std::ranges::count(names, "") != 0) {
    return absl::InvalidArgumentError("--rdmashim-policy is empty; give it a policy's name");
  }
  const absl::StatusOr<std::string> annotated = spec.PolicyName();
  if (!annotated.ok()) return annotated.status();
  if (!annotated->empty()) names.push_back(*annotated);

  const Host host = ReadHost();
  const bool has_devices = spec.HasDevices(host);
  const absl::StatusOr<Tenancy> tenancy = Tenancy::Of(spec, line);
  // A container without the filter could use a device fd that another sends it. An annotation asks
  // for this very container to be confined, where the option may be a default for all.
  const bool shares_devices =
      !host.nodes.empty() && (!annotated->empty() || (tenancy.ok() && !tenancy->pod_id.empty()));
  if (!has_devices && !shares_devices && !IsNvidiaRuntime(runtime) &&
      !HasShutNode(spec, names, tenancy.value_or(Tenancy()))) {
    RETURN_IF_ERROR(CheckPolicyNames(names));
    return false;
  }

  const absl::StatusOr<std::vector<host::HostNode>> nodes = spec.Devices(host);
  for (const absl::Status& status :
       {tenancy.status(), nodes.status(), spec.CheckConfinable(), spec.CheckNoVacantNumber(host),
        CheckLine(line),
        has_devices ? CheckImage(spec.json().at("root").at("path")) : absl::OkStatus()}) {
    if (!status.ok()) return status;
  }
  // A runtime runs poststop hooks in the bundle, at `delete`.
  const bool keeps_folder = spec.HasPoststopHooks() && line.subcommand() == "create";
  RETURN_IF_ERROR(
      Confine(line, *tenancy, {"", keeps_folder, tenancy->name, *nodes, names}, has_devices, spec));
  return true;
}

}  // namespace

absl::StatusOr<bool> PrepareContainer(RuntimeLine& line) {
  const fs::path bundle = fs::absolute(line.Last("bundle", "."));
  // crun looks for any other name from the working folder.
  const std::string name = line.Last("config", "config.json");
  const std::string path = name == "config.json" ? bundle / name : fs::absolute(name);
  const absl::StatusOr<std::string> text = ReadWholeFile(path);
  if (!text.ok()) return text.status();
  try {
    absl::StatusOr<OciSpec> spec = OciSpec::Parse(*text, bundle);
    if (spec.ok()) return Prepare(line, *spec);
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read ", path, ": ", spec.status().message()));
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", path, ": ", error.what()));
  }
}

}  // namespace rdmashim::oci
