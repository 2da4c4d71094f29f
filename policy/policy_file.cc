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

absl::Status ParseLayer(Layer& layer, const std::string& text,
                        const std::optional<std::string>& job_nodes) {
  absl::StatusOr<Policy> policy = ParsePolicy(text, layer.path);
  if (!policy.ok()) return policy.status();
  if (const absl::Status status = ResolvePeers(*policy, job_nodes); !status.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat(layer.path, ": rdma.peers names nodes, and ", status.message()));
  }
  // The broker changes to /, where a relative path would name another file.
  std::error_code error;
  if (policy->Restricts(Key::kAuditFile) && policy->audit_file() != kSyslog) {
    (*policy)[Key::kAuditFile].entries = {std::filesystem::absolute(policy->audit_file(), error)};
  }
  if (error) {
    return absl::ErrnoToStatus(error.value(), "cannot place audit.file; give an absolute path");
  }
  layer.policy = *std::move(policy);
  return absl::OkStatus();
}

// Returns the hash of its text.
absl::StatusOr<uint64_t> ReadLayer(Layer& layer, const std::optional<std::string>& job_nodes) {
  const absl::StatusOr<std::string> text = layer.path.empty() ? "" : ReadPolicyText(layer.path);
  absl::Status status = text.ok() ? ParseLayer(layer, *text, job_nodes) : text.status();
  if (!status.ok()) return status;
  return HashOf(*text);
}

absl::StatusOr<PolicyFiles> WithLayer(PolicyFiles files, Layer layer, uint64_t hash) {
  std::vector<Layer> layers = files.layers.all();
  if (layer.kind == Layer::Kind::kJob) {
    layers.pop_back();
    files.path = layer.path;
    files.hash = absl::StrFormat("%016x", hash);
  }
  files.fingerprints.insert(files.fingerprints.end(), {HashOf(layer.path), hash});
  layers.push_back(std::move(layer));
  if (layers.size() >= Layers::kMost) {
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

absl::StatusOr<PolicyFiles> LoadPolicy(const PolicySources& sources) {
  absl::StatusOr<std::vector<Layer>> found = FindLayers(sources);
  if (!found.ok()) return found.status();
  std::vector<Layer>& layers = *found;
  std::vector<uint64_t> hashes;
  for (Layer& layer : layers) {
    const absl::StatusOr<uint64_t> hash = ReadLayer(layer, sources.job_nodes);
    if (!hash.ok()) return hash.status();
    hashes.push_back(*hash);
  }

  Policy& job = layers.back().policy;
  const bool has_only_ceiling =
      sources.job.empty() && !sources.learning && layers[0].kind == Layer::Kind::kCeiling;
  if (has_only_ceiling) {
    // The default policy leaves these to a ceiling that is enforced.
    const Policy& ceiling = layers[0].policy;
    if (ceiling.enforce()) job[Key::kAccept] = ceiling[Key::kAccept];
    if (ceiling.enforce() && ceiling[Key::kDmabuf].number != 0)
      job[Key::kDmabuf] = ceiling[Key::kDmabuf];

  } else if (sources.learning) {
    const Value accept = job[Key::kAccept];
    job = Policy::AllowingAll();
    job[Key::kAccept] = accept;
    job[Key::kDmabuf].set_in_file = true;
  }
  const size_t named = has_only_ceiling ? 0 : layers.size() - 1;
  const std::string path = layers[named].path;
  // As the sandbox exports it.
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(path, error);
  return PolicyFiles{Layers(std::move(layers)),
                     path,
                     absl::StrFormat("%016x", hashes[named]),
                     {HashOf(absolute), hashes[named]},
                     sources.job_nodes};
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
  if (std::ranges::count(files.layers.all(), layer.path, &Layer::path) != 0) return files;
  const absl::StatusOr<uint64_t> hash = ReadLayer(layer, files.job_nodes);
  if (!hash.ok()) return hash.status();
  return WithLayer(std::move(files), std::move(layer), *hash);
}

absl::StatusOr<PolicyFiles> WithOwnPolicy(PolicyFiles files, const std::string& path,
                                          const std::string& text) {
  Layer layer = {Layer::Kind::kFurther, path, {}};
  if (absl::Status status = ParseLayer(layer, text, files.job_nodes); !status.ok()) return status;
  // What the sandbox does without, it did without from its start.
  layer.policy[Key::kAccept] = files.layers.settings()[Key::kAccept];
  return WithLayer(std::move(files), std::move(layer), HashOf(text));
}

}  // namespace rdmashim::policy
