#include "policy/policy_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/fingerprint.h"
#include "base/printable.h"
#include "policy/hosts.h"
#include "policy/reader.h"

namespace rdmashim::policy {
namespace {

uint64_t HashOf(const std::string& text) { return Fingerprint(text.data(), text.size()); }

// One that is there and cannot be read, such as a dangling link, must stop everything.
bool MayExist(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0 || errno != ENOENT;
}

absl::StatusOr<std::string> TenantPath(const std::string& tenant) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(tenant, absl::MaxSplits('/', 1));
  // Engines allow more than plain names, as in the user ann@example.org.
  const std::string& name = parts.second;
  if (std::ranges::count(kTenantKinds, parts.first) != 0 && !name.empty() && name[0] != '.' &&
      !absl::StrContains(name, '/') && std::ranges::none_of(name, absl::ascii_iscntrl)) {
    return absl::StrCat(kTenantFolder, "/", tenant, ".toml");
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "\"", Printable(tenant), "\" is no tenant; write KIND/NAME, where KIND is one of ",
      absl::StrJoin(kTenantKinds, ", ")));
}

// The layers from the top, not yet read.
absl::StatusOr<std::vector<Layer>> FindLayers(const PolicySources& sources) {
  std::vector<Layer> layers;
  if (MayExist(kCeilingPath)) layers.push_back({Layer::Kind::kCeiling, kCeilingPath, {}});
  for (const std::string& tenant : sources.tenants) {
    const absl::StatusOr<std::string> path = TenantPath(tenant);
    if (!path.ok()) return path.status();
    if (MayExist(*path)) layers.push_back({Layer::Kind::kTenant, *path, {}});
  }
  layers.push_back({Layer::Kind::kJob, sources.job, {}});
  if (layers.size() < Layers::kMost) return layers;
  return absl::InvalidArgumentError("there are too many tenants' files; name fewer tenants");
}

absl::Status ParseLayer(Layer& layer, const OwnPolicy& file,
                        const std::optional<std::string>& job_nodes) {
  absl::StatusOr<Policy> policy = ParsePolicy(file.text, layer.path);
  if (!policy.ok()) return policy.status();
  if (const absl::Status status = ResolvePeers(*policy, job_nodes); !status.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat(layer.path, ": rdma.peers names nodes, and ", status.message()));
  }
  // The broker changes to /, where a relative path would name another file.
  if (policy->Restricts(Key::kAuditFile) && policy->audit_file() != kSyslog) {
    const auto path = std::filesystem::path(file.folder) / policy->audit_file();
    if (path.is_relative()) {
      return absl::NotFoundError(
          "cannot place audit.file, as the working folder has gone; give an absolute path");
    }
    (*policy)[Key::kAuditFile].entries = {path};
  }
  layer.policy = *std::move(policy);
  layer.hash = HashOf(file.text);
  return absl::OkStatus();
}

absl::Status ReadLayer(Layer& layer, const absl::StatusOr<OwnPolicy>& file,
                       const std::optional<std::string>& job_nodes) {
  return file.ok() ? ParseLayer(layer, *file, job_nodes) : file.status();
}

absl::StatusOr<PolicyFiles> WithLayer(PolicyFiles files, Layer layer) {
  std::vector<Layer> layers = files.layers.all();
  if (layer.kind == Layer::Kind::kJob) {
    layers.pop_back();
    files.path = layer.path;
    files.hash = absl::StrFormat("%016x", layer.hash);
  }
  files.fingerprints.insert(files.fingerprints.end(), {HashOf(layer.path), layer.hash});
  layers.push_back(std::move(layer));
  if (layers.size() >= Layers::kMost) {
    return absl::InvalidArgumentError("too many policies are nested; merge some");
  }
  files.layers = Layers(std::move(layers));
  return files;
}

absl::StatusOr<PolicyFiles> LoadWith(const PolicySources& sources,
                                     const absl::StatusOr<OwnPolicy>& own) {
  absl::StatusOr<std::vector<Layer>> found = FindLayers(sources);
  if (!found.ok()) return found.status();
  std::vector<Layer>& layers = *found;
  for (Layer& layer : layers) {
    absl::Status status =
        ReadLayer(layer, layer.kind == Layer::Kind::kJob ? own : OwnPolicy::Read(layer.path),
                  sources.job_nodes);
    if (!status.ok()) return status;
  }

  Policy& job = layers.back().policy;
  const bool has_only_ceiling =
      sources.job.empty() && !sources.learning && layers[0].kind == Layer::Kind::kCeiling;
  if (has_only_ceiling) {
    // The default policy leaves these to a ceiling that is enforced.
    const Policy& ceiling = layers[0].policy;
    for (const Key key : {Key::kAccept, Key::kExtraControls, Key::kExtraClasses}) {
      if (ceiling.enforce()) job[key] = ceiling[key];
    }
    if (ceiling.enforce() && ceiling[Key::kDmabuf].number != 0)
      job[Key::kDmabuf] = ceiling[Key::kDmabuf];

  } else if (sources.learning) {
    const Value accept = job[Key::kAccept];
    job = Policy::AllowingAll();
    job[Key::kAccept] = accept;
    for (const Key key : {Key::kDmabuf, Key::kExtraControls, Key::kExtraClasses})
      job[key].set_in_file = true;
  }
  const size_t named = has_only_ceiling ? 0 : layers.size() - 1;
  const std::string path = layers[named].path;
  const uint64_t hash = layers[named].hash;
  // As the sandbox exports it.
  const std::string absolute = path.empty() ? "" : std::filesystem::path(own->folder) / path;
  return PolicyFiles{Layers(std::move(layers)), path,    absl::StrFormat("%016x", hash),
                     {HashOf(absolute), hash},  sources, *own};
}

}  // namespace

bool IsPlainName(const std::string& name) {
  const auto plain = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("-_.", letter);
  };
  return !name.empty() && name.size() <= 100 && name[0] != '.' && std::ranges::all_of(name, plain);
}

absl::Status CheckHasFile(const std::string& tenant) {
  const absl::StatusOr<std::string> path = TenantPath(tenant);
  if (!path.ok() || MayExist(*path)) return path.status();
  return absl::NotFoundError(absl::StrCat(
      "the tenant ", Printable(tenant), " has no file, as ", Printable(*path),
      " does not exist; write the name as its file has it, in the same case and without .toml"));
}

absl::StatusOr<OwnPolicy> OwnPolicy::Read(const std::string& path) {
  absl::StatusOr<std::string> text = path.empty() ? "" : ReadPolicyText(path);
  if (!text.ok()) return text.status();
  std::error_code error;
  return OwnPolicy{path, *std::move(text), std::filesystem::current_path(error)};
}

absl::StatusOr<PolicyFiles> LoadPolicy(const PolicySources& sources) {
  return LoadWith(sources, OwnPolicy::Read(sources.job));
}

absl::StatusOr<PolicyFiles> Reload(const PolicyFiles& earlier,
                                   const std::optional<OwnPolicy>& own) {
  PolicySources sources = earlier.sources;
  if (own) sources.job = own->path;
  absl::StatusOr<PolicyFiles> files = LoadWith(sources, own.value_or(earlier.own));
  if (!files.ok()) return files;
  files->generation = earlier.generation + 1;
  files->replaced = own && earlier.own.path.empty() ? earlier.layers.job().path : earlier.replaced;
  // The sandbox's processes still have the first policy's name in their environment.
  files->fingerprints.insert(files->fingerprints.end(), earlier.fingerprints.begin(),
                             earlier.fingerprints.end());
  std::ranges::sort(files->fingerprints);
  files->fingerprints.erase(std::ranges::unique(files->fingerprints).begin(),
                            files->fingerprints.end());
  return WithNamedPolicies(*std::move(files), earlier.names);
}

absl::StatusOr<PolicyFiles> WithNamedPolicy(PolicyFiles files, const std::string& name) {
  if (name.empty()) return files;
  if (!IsPlainName(name)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "\"", Printable(name.substr(0, 100)),
        "\" is no policy's name; give that of a file in /etc/rdmashim/policies, without .toml"));
  }
  const Layer& last = files.layers.all().back();
  const bool is_first = last.kind == Layer::Kind::kJob && last.path.empty();
  Layer layer = {is_first ? Layer::Kind::kJob : Layer::Kind::kFurther,
                 absl::StrCat("/etc/rdmashim/policies/", name, ".toml"),
                 {}};
  if (layer.path == files.replaced || std::ranges::count(files.names, name) != 0) return files;
  absl::Status status = ReadLayer(layer, OwnPolicy::Read(layer.path), files.sources.job_nodes);
  if (!status.ok()) return status;
  files.names.push_back(name);
  return WithLayer(std::move(files), std::move(layer));
}

absl::StatusOr<PolicyFiles> WithNamedPolicies(PolicyFiles files,
                                              const std::vector<std::string>& names) {
  absl::StatusOr<PolicyFiles> with = std::move(files);
  for (const std::string& name : names) {
    if (with.ok()) with = WithNamedPolicy(*std::move(with), name);
  }
  return with;
}

absl::StatusOr<PolicyFiles> WithOwnPolicy(PolicyFiles files, const std::string& path,
                                          const std::string& text) {
  Layer layer = {Layer::Kind::kFurther, path, {}};
  if (absl::Status status = ParseLayer(layer, {path, text, "/"}, files.sources.job_nodes);
      !status.ok())
    return status;
  // What the sandbox does without, it did without from its start.
  layer.policy[Key::kAccept] = files.layers.settings()[Key::kAccept];
  return WithLayer(std::move(files), std::move(layer));
}

}  // namespace rdmashim::policy
