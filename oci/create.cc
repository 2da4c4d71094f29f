#include "oci/create.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "audit/log.h"
#include "base/capabilities.h"
#include "base/log.h"
#include "host/installation.h"
#include "oci/daemon.h"
#include "oci/preload_file.h"
#include "oci/spec.h"
#include "oci/state.h"

namespace rdmashim::oci {
namespace {

namespace fs = std::filesystem;

Host ReadHost() {
  const std::string devices = ReadWholeFile("/proc/devices").value_or("");
  Host host = {host::HostNodes(), sandbox::NodePatterns(devices, host::CmNodeNumber())};
  for (const nvidia::Major& major : nvidia::NvidiaMajors(devices)) {
    host.guarded.push_back(sandbox::AllOfMajor(major.number));
  }
  return host;
}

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

absl::StatusOr<policy::PolicyFiles> PolicyOf(const OciSpec& spec) {
  const absl::StatusOr<std::string> name = spec.PolicyName();
  if (!name.ok()) return name.status();
  return policy::LoadPolicy(
      {name->empty() ? "" : absl::StrCat("/etc/rdmashim/policies/", *name, ".toml")});
}

// The runtime's standard streams become the container's, unless that gets a terminal. The engine
// then reads them to their end, and would wait for the broker.
absl::StatusOr<std::optional<audit::Destination>> OpenLog(const policy::Policy& policy,
                                                          const OciSpec& spec) {
  if (spec.HasTerminal() && audit::Destination::IsInherited(policy.audit_file())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "audit.file cannot be ", policy.audit_file(),
        " for a container with a terminal; start it without one, or log to a file or to syslog"));
  }
  return audit::OpenAuditLog(policy);
}

// Libraries find their devices by stat. These are the real numbers in a mount where none opens.
absl::Status AddInertNodes(const std::string& folder, const std::vector<host::HostNode>& nodes,
                           OciSpec& spec) {
  for (const host::HostNode& node : nodes) {
    const std::string file = absl::StrCat(folder, "/node-", node.number);
    if (mknod(file.c_str(), S_IFCHR, node.number) != 0 ||
        chown(file.c_str(), node.user, node.group) != 0 || chmod(file.c_str(), node.mode) != 0) {
      return absl::ErrnoToStatus(errno, "cannot make " + file);
    }
    spec.AddMount(file, node.path);
  }
  return absl::OkStatus();
}

std::vector<std::string> HiddenFolders(const broker::Config& config) {
  std::vector<std::string> folders = config.hidden_functions;
  for (const grant::GrantedDevice& device : config.grant.rdma.initial()) {
    if (device.hidden) {
      folders.push_back(Canonical(device.folder));
    }
  }
  std::erase(folders, "");
  return folders;
}

// The engine's bundle is left as it is. The shim is copied, so that an upgrade does not touch it.
absl::Status WriteBundle(const std::string& folder, const broker::Config& config,
                         std::vector<host::HostNode> nodes, OciSpec& spec) {
  const absl::StatusOr<host::Installation> files = host::FindInstallation();
  if (!files.ok()) return files.status();
  const std::string shim = folder + "/librdmashim.so";
  fs::copy_file(files->library, shim);
  fs::permissions(shim, fs::perms(0555));
  spec.RemoveDevices({host::HostNodes(), config.guarded});
  // /run is often noexec, which a user namespace cannot undo. A mount keeps its file too, if an
  // upgrade replaces it and does not write into it.
  spec.AddMount(spec.HasUserNamespace() ? files->library : shim, protocol::kShimInContainer);
  spec.Preload();
  if (absl::Status status = AddPreloadFile(folder, spec); !status.ok()) return status;
  spec.HideInSys(HiddenFolders(config));
  spec.AddHook({files->command, kHookSubcommand, folder});
  std::erase_if(nodes,
                [&](const host::HostNode& node) { return config.LookUpNode(node.number) != 0; });
  if (absl::Status status = AddInertNodes(folder, nodes, spec); !status.ok()) return status;
  if (const std::string label = spec.MountLabel(); !label.empty()) {
    for (const fs::path& file : fs::recursive_directory_iterator(folder)) {
      lsetxattr(file.c_str(), "security.selinux", label.c_str(), label.size() + 1, 0);
    }
  }
  return WriteJson(folder + "/config.json", spec.json());
}

// Forks twice, as this process becomes the runtime, which must not find the broker as its child.
absl::Status StartBroker(Container container) {
  const pid_t child = fork();
  if (child == 0) {
    if (fork() == 0) RunContainerDaemon(std::move(container));
    _exit(0);
  }
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start the broker");
  waitpid(child, nullptr, 0);
  return absl::OkStatus();
}

absl::Status Confine(RuntimeLine& line, OciSpec& spec, const std::vector<host::HostNode>& nodes) {
  const absl::StatusOr<policy::PolicyFiles> policy = PolicyOf(spec);
  if (!policy.ok()) return policy.status();
  broker::Options options = {.narrowing = {.nodes = nodes}};
  const absl::StatusOr<broker::Config> config = broker::Configure(*policy, options);
  if (!config.ok()) return config.status();
  for (const std::string& warning : config->warnings) {
    Log(LogLevel::kInfo, warning);
  }
  const absl::StatusOr<protocol::Confinement> confinement =
      sandbox::MakeConfinement(config->guarded, broker::FilterFor(*config, 0), false);
  if (!confinement.ok()) return confinement.status();

  absl::StatusOr<std::optional<audit::Destination>> log = OpenLog(policy->layers.settings(), spec);
  if (!log.ok()) return log.status();

  UniqueFd lock;
  const absl::StatusOr<std::string> folder = MakeStateFolder(line.id(), line.Last({"root"}), lock);
  if (!folder.ok()) return folder.status();
  absl::Cleanup remove = [&] {
    std::error_code ignored;
    fs::remove_all(*folder, ignored);
  };
  absl::Status status = WriteBundle(*folder, *config, nodes, spec);
  UniqueFd server = ContainerSocket(*folder, SocketEnd::kListening);
  if (status.ok() && !server) status = absl::ErrnoToStatus(errno, "cannot listen in " + *folder);
  if (status.ok()) {
    // A runtime runs poststop hooks in the bundle, at `delete`.
    status = StartBroker({*folder, spec.HasPoststopHooks() && line.subcommand() == "create",
                          std::move(lock), std::move(server), *policy, options, *confinement,
                          spec.Capabilities(), *std::move(log)});
  }
  if (status.ok()) {
    status = JoinContainer(ContainerSocket(*folder, SocketEnd::kConnected));
  }
  if (!status.ok()) return status;
  std::move(remove).Cancel();
  line.Remove({"bundle", "b", "config"});
  line.Add("bundle", *folder);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> PrepareContainer(RuntimeLine& line) {
  const fs::path bundle = fs::absolute(line.Last({"bundle", "b"}, "."));
  const std::string path = bundle / line.Last({"config"}, "config.json");
  const absl::StatusOr<std::string> text = ReadWholeFile(path);
  if (!text.ok()) return text.status();
  try {
    absl::StatusOr<OciSpec> spec = OciSpec::Parse(*text, bundle);
    if (!spec.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("cannot read ", path, ": ", spec.status().message()));
    }
    const Host host = ReadHost();
    if (!spec->HasDevices(host)) return false;
    const absl::StatusOr<std::vector<host::HostNode>> nodes = spec->Devices(host);
    absl::Status status = nodes.status();
    status.Update(spec->CheckConfinable());
    if (line.subcommand() == "restore" || !line.Values({"f"}).empty()) {
      status.Update(
          absl::FailedPreconditionError("cannot confine a container that is restored or named by "
                                        "-f; use create or run, and --config"));
    }
    if (geteuid() != 0 || (EffectiveCapabilities() & CapabilityBit(CAP_SYS_ADMIN)) == 0) {
      status.Update(absl::FailedPreconditionError(
          "cannot confine a rootless container, which has no device cgroup; run the engine as "
          "root, or make `rdmashim run --` the entrypoint"));
    }
    if (status.ok()) status = CheckImage(spec->json().at("root").at("path"));
    if (status.ok()) status = Confine(line, *spec, *nodes);
    if (!status.ok()) return status;
    return true;
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", path, ": ", error.what()));
  }
}

}  // namespace rdmashim::oci
