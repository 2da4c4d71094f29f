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
#include "base/files.h"
#include "base/fingerprint.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "policy/cut.h"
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
    ASSIGN_OR_RETURN(const std::string path, TenantPath(tenant));
    if (MayExist(path)) layers.push_back({Layer::Kind::kTenant, path, {}});
  }
  const bool has_default = sources.job.empty() && !sources.learning && MayExist(kDefaultPath);
  layers.push_back({Layer::Kind::kJob, has_default ? kDefaultPath : sources.job, {}});
  if (layers.size() < Layers::kMost) return layers;
  return absl::InvalidArgumentError("there are too many tenants' files; name fewer tenants");
}

absl::Status ParseLayer(Layer& layer, const PolicyText& file, const PolicySources& sources) {
  const std::optional<std::string> job_nodes = sources.has_agent ? std::nullopt : sources.job_nodes;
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

absl::Status ReadSiteLayer(Layer& layer, const PolicySources& sources) {
  ASSIGN_OR_RETURN(PolicyText file, PolicyText::Read(layer.path));
  file.folder = sources.folder;
  return ParseLayer(layer, file, sources);
}

absl::StatusOr<PolicyFiles> WithLayer(PolicyFiles files, Layer layer) {
  std::vector<Layer> layers = files.layers.all();
  if (layer.kind == Layer::Kind::kJob) {
    layers.pop_back();
    files.path = layer.path;
    files.hash = absl::StrFormat("%016x", layer.hash);
  }
  files.known_paths.insert(HashOf(layer.path));
  files.known_texts.insert(layer.hash);
  layers.push_back(std::move(layer));
  // The bound leaves room for a cut, and for --device and --gpu.
  if (layers.size() + (IsCut(files.layers) ? 1 : 2) > Layers::kMost) {
    return absl::InvalidArgumentError("too many policies are nested; merge some");
  }
  files.layers = Layers(std::move(layers));
  return files;
}

}  // namespace

bool IsPlainName(const std::string& name) {
  const auto plain = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("-_.", letter);
  };
  return !name.empty() && name.size() <= 100 && name[0] != '.' && std::ranges::all_of(name, plain);
}

std::vector<std::string> SiteFiles() {
  std::vector<std::string> files;
  const auto add_folder = [&](const std::string& folder) {
    for (const std::string& name : ListFolder(folder)) {
      if (name.ends_with(".toml") && name[0] != '.')
        files.push_back(absl::StrCat(folder, "/", name));
    }
  };
  if (MayExist(kCeilingPath)) files.emplace_back(kCeilingPath);
  for (const char* kind : kTenantKinds) add_folder(absl::StrCat(kTenantFolder, "/", kind));
  if (MayExist(kDefaultPath)) files.emplace_back(kDefaultPath);
  add_folder(kNamedFolder);
  return files;
}

bool SiteObserves() {
  const auto mode_of = [](const std::string& path) -> uint64_t {
    const absl::StatusOr<std::string> text = ReadPolicyText(path);
    const absl::StatusOr<Policy> policy = text.ok() ? ParsePolicy(*text, path) : text.status();
    return policy.ok() ? (*policy)[Key::kMode].number : kEnforce;
  };
  return mode_of(kCeilingPath) == kObserve &&
         std::ranges::none_of(SiteFiles(),
                              [&](const std::string& path) { return mode_of(path) == kEnforce; });
}

absl::Status CheckHasFile(const std::string& tenant) {
  const absl::StatusOr<std::string> path = TenantPath(tenant);
  if (!path.ok() || MayExist(*path)) return path.status();
  return absl::NotFoundError(absl::StrCat(
      "the tenant ", Printable(tenant), " has no file, as ", Printable(*path),
      " does not exist; write the name as its file has it, in the same case and without .toml"));
}

absl::StatusOr<PolicyText> PolicyText::Read(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, path.empty() ? "" : ReadPolicyText(path));
  std::error_code error;
  return PolicyText{path, std::move(text), std::filesystem::current_path(error)};
}

absl::StatusOr<PolicyFiles> LoadPolicy(PolicySources sources, const PolicyText& own) {
  if (sources.folder.empty()) sources.folder = own.folder;
  ASSIGN_OR_RETURN(std::vector<Layer> layers, FindLayers(sources));
  for (Layer& layer : layers) {
    const bool is_own = layer.kind == Layer::Kind::kJob && layer.path == sources.job;
    RETURN_IF_ERROR(is_own ? ParseLayer(layer, own, sources) : ReadSiteLayer(layer, sources));
  }

  Policy& job = layers.back().policy;
  const bool has_only_ceiling =
      layers.back().path.empty() && !sources.learning && layers[0].kind == Layer::Kind::kCeiling;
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
  // rdmashim's default policy is no file, and so does not end an observation.
  if (layers.back().path.empty() && Observe(std::span(layers).first(layers.size() - 1)))
    job[Key::kMode].number = kObserve;
  const size_t named = has_only_ceiling ? 0 : layers.size() - 1;
  const std::string path = layers[named].path;
  const uint64_t hash = layers[named].hash;
  // As the sandbox exports it.
  const std::string absolute = path.empty() ? "" : std::filesystem::path(own.folder) / path;
  return PolicyFiles{Layers(std::move(layers)),
                     path,
                     absl::StrFormat("%016x", hash),
                     {HashOf(absolute)},
                     {hash},
                     sources,
                     own};
}

absl::StatusOr<PolicyFiles> LoadPolicy(const PolicySources& sources) {
  ASSIGN_OR_RETURN(const PolicyText own, PolicyText::Read(sources.job));
  return LoadPolicy(sources, own);
}

absl::StatusOr<PolicyFiles> Reload(const PolicyFiles& earlier,
                                   const std::optional<PolicyText>& own) {
  PolicySources sources = earlier.sources;
  if (own) sources.job = own->path;
  ASSIGN_OR_RETURN(PolicyFiles files, LoadPolicy(sources, own.value_or(earlier.own)));
  files.generation = earlier.generation + 1;
  files.replaced = own && earlier.own.path.empty() ? earlier.layers.job().path : earlier.replaced;
  files.known_paths.insert(earlier.known_paths.begin(), earlier.known_paths.end());
  if (IsCut(earlier.layers)) {
    std::vector<Layer> layers = files.layers.all();
    layers.insert(layers.begin(), earlier.layers.all()[0]);
    files.layers = Layers(std::move(layers));
  }
  return WithNamedPolicies(std::move(files), earlier.names);
}

absl::StatusOr<PolicyFiles> WithNamedPolicies(PolicyFiles files,
                                              const std::vector<std::string>& names,
                                              std::span<const Layer> fallback) {
  for (const std::string& name : names) {
    if (name.empty()) continue;
    if (!IsPlainName(name)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "\"", Printable(name.substr(0, 100)),
          "\" is no policy's name; give that of a file in /etc/rdmashim/policies, without .toml"));
    }
    const Layer& last = files.layers.all().back();
    const bool is_first =
        last.kind == Layer::Kind::kJob && !last.is_named && files.sources.job.empty();
    Layer layer = {.kind = is_first ? Layer::Kind::kJob : Layer::Kind::kFurther,
                   .path = absl::StrCat(kNamedFolder, "/", name, ".toml"),
                   .policy = {},
                   .is_named = true};
    if (layer.path == files.replaced || std::ranges::count(files.names, name) != 0) continue;
    if (absl::Status status = ReadSiteLayer(layer, files.sources); !status.ok()) {
      const auto earlier = std::ranges::find(fallback, layer.path, &Layer::path);
      if (earlier == fallback.end()) return status;
      layer.policy = earlier->policy;
      layer.hash = earlier->hash;
    }
    files.names.push_back(name);
    ASSIGN_OR_RETURN(files, WithLayer(std::move(files), std::move(layer)));
  }
  return files;
}

absl::StatusOr<PolicyFiles> WithOwnPolicy(PolicyFiles files, const std::string& path,
                                          const std::string& text) {
  Layer layer = {Layer::Kind::kFurther, path, {}};
  RETURN_IF_ERROR(ParseLayer(layer, {path, text, "/"}, files.sources));
  // What the sandbox does without, it did without from its start.
  layer.policy[Key::kAccept] = files.layers.settings()[Key::kAccept];
  return WithLayer(std::move(files), std::move(layer));
}

}  // namespace rdmashim::policy
