#include "oci/create.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "audit/log.h"
#include "base/capabilities.h"
#include "base/json_message.h"
#include "base/log.h"
#include "grant/other_nodes.h"
#include "host/installation.h"
#include "oci/bundle.h"
#include "oci/daemon.h"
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

// A container that is being made.
struct Creation {
  OciSpec& spec;
  bool has_devices;
  std::vector<std::string> tenants;
  Description description;
  UniqueFd lock{};
};

absl::Status StartOwnBroker(Creation& made, bool for_pod) {
  const Description& described = made.description;
  absl::StatusOr<policy::PolicyFiles> policy = policy::LoadPolicy({.tenants = made.tenants});
  if (policy.ok()) policy = policy::WithNamedPolicies(*std::move(policy), described.policies);
  if (!policy.ok()) return policy.status();
  const broker::Options options = {.narrowing = {.nodes = described.nodes}, .shared = for_pod};
  const absl::StatusOr<broker::Config> config = broker::Configure(*policy, options);
  if (!config.ok()) return config.status();
  for (const std::string& warning : config->warnings) Log(LogLevel::kInfo, warning);
  const absl::StatusOr<protocol::Confinement> confinement = broker::ConfinementFor(*config);
  if (!confinement.ok()) return confinement.status();
  const policy::Policy& settings = policy->layers.settings();
  if (absl::Status status = CheckLog(settings.audit_file(), made.spec); !status.ok()) return status;
  absl::StatusOr<std::optional<audit::Destination>> log = audit::OpenAuditLog(settings);
  if (!log.ok()) return log.status();

  const absl::StatusOr<host::Installation> files = host::FindInstallation();
  if (!files.ok()) return files.status();
  BundlePlan plan = BundlePlan::For(*config);
  plan.command = files->command;
  plan.shim = plan.installed_shim = files->library;
  if (absl::Status status = WriteBundle(described.folder, plan, made.has_devices, made.spec);
      !status.ok())
    return status;
  UniqueFd server = ContainerSocket(described.folder, SocketEnd::kListening);
  if (!server) return absl::ErrnoToStatus(errno, "cannot listen in " + described.folder);

  // Twice, as this process becomes the runtime, which must not find the broker as its child.
  const pid_t child = fork();
  if (child == 0) {
    if (fork() == 0) {
      RunContainerDaemon(
          {described, std::move(made.lock), std::move(server), *confinement},
          {*policy, options, for_pod ? broker::kCommandCapabilities : made.spec.Capabilities(),
           files->library, *std::move(log)});
    }
    _exit(0);
  }
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start the broker");
  waitpid(child, nullptr, 0);
  return JoinContainer(ContainerSocket(described.folder, SocketEnd::kConnected));
}

// See Kind::kAdd.
absl::Status AddToPod(Creation& made, const UniqueFd& pod) {
  const ContainerRequest request = {ContainerRequest::Kind::kAdd};
  UniqueFd none;
  const bool sent = SendWithFd(pod.get(), &request, sizeof request, -1) &&
                    SendJson(pod, nlohmann::json(made.description), made.lock.get());
  const nlohmann::json reply = sent ? ReceiveJson(pod, none) : Json();
  if (!reply.is_object()) {
    return absl::UnavailableError("the pod's broker has died; delete the pod, and start it again");
  }
  if (reply.contains("error"))
    return absl::FailedPreconditionError(reply["error"].get<std::string>());
  const std::string log = reply.at("audit_file");
  absl::Status status = CheckLog(log, made.spec);
  if (status.ok()) status = MarkAsInPod(made.description.folder);
  if (status.ok())
    status = WriteBundle(made.description.folder, reply.at("plan"), made.has_devices, made.spec);
  if (!status.ok()) return status;
  if (audit::Destination::IsInherited(log)) {
    const absl::StatusOr<audit::Destination> stream = audit::Destination::Open(log);
    if (!stream.ok()) return stream.status();
    SendWithFd(pod.get(), "", 1, stream->fd());
  }
  return JoinContainer(pod);
}

absl::Status Confine(RuntimeLine& line, const Owner& owner, Creation& made) {
  const std::string root = line.Last("root");
  // A pod that began under an earlier release has no broker, and each container gets its own.
  const std::string pod = owner.pod_id == line.id() ? "" : FolderOfPod(owner.pod_id, root);
  const UniqueFd link = pod.empty() ? UniqueFd() : ContainerSocket(pod, SocketEnd::kConnected);
  if (link) BecomeBuildOf(PeerOf(link.get()).pid, line);

  const absl::StatusOr<std::string> folder = MakeStateFolder(line.id(), root, made.lock);
  if (!folder.ok()) return folder.status();
  absl::Cleanup remove = [&] {
    std::error_code ignored;
    fs::remove_all(*folder, ignored);
  };
  made.description.folder = *folder;
  absl::Status status =
      pod.empty() ? StartOwnBroker(made, owner.pod_id == line.id()) : AddToPod(made, link);
  if (!status.ok()) return status;
  std::move(remove).Cancel();
  line.Remove("config");
  line.Set("bundle", *folder);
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
bool HasShutNode(const OciSpec& spec, const std::vector<std::string>& names, const Owner& owner) {
  const std::string devices = ReadWholeFile("/proc/devices").value_or("");
  const auto has_any_of = [&](std::span<const host::OtherDriver> drivers) {
    Host others = {host::AllNodes(), {}};
    for (const host::OtherDriver& driver : drivers)
      std::ranges::copy(confine::NodePatterns(devices, driver), std::back_inserter(others.guarded));
    return spec.HasDevices(others);
  };
  if (!has_any_of(host::kOtherDrivers)) return false;
  absl::StatusOr<policy::PolicyFiles> policy = policy::LoadPolicy({.tenants = owner.tenants});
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
  const absl::StatusOr<Owner> owner = Owner::Of(spec, line);
  // A container without the filter could use a device fd that another sends it. An annotation asks
  // for this very container to be confined, where the option may be a default for all.
  const bool shares_devices =
      !host.nodes.empty() && (!annotated->empty() || (owner.ok() && !owner->pod_id.empty()));
  if (!has_devices && !shares_devices && !IsNvidiaRuntime(runtime) &&
      !HasShutNode(spec, names, owner.value_or(Owner()))) {
    if (absl::Status status = CheckPolicyNames(names); !status.ok()) return status;
    return false;
  }

  const absl::StatusOr<std::vector<host::HostNode>> nodes = spec.Devices(host);
  for (const absl::Status& status :
       {owner.status(), nodes.status(), spec.CheckConfinable(), spec.CheckNoVacantNumber(host),
        CheckLine(line),
        has_devices ? CheckImage(spec.json().at("root").at("path")) : absl::OkStatus()}) {
    if (!status.ok()) return status;
  }
  // A runtime runs poststop hooks in the bundle, at `delete`.
  Creation made = {spec,
                   has_devices,
                   owner->tenants,
                   {.keeps_folder = spec.HasPoststopHooks() && line.subcommand() == "create",
                    .owner = owner->fields,
                    .nodes = *nodes,
                    .policies = names}};
  if (absl::Status status = Confine(line, *owner, made); !status.ok()) return status;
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
