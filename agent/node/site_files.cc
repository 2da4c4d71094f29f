#include "agent/node/site_files.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "audit/destination.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "policy/hosts.h"
#include "policy/identity.h"
#include "policy/policy_file.h"
#include "policy/reader.h"

namespace rdmashim::agent {
namespace {

std::string ShownPath(const std::string& name) {
  return absl::StrCat(ParentOf(policy::kCeilingPath), "/", name);
}

absl::Status CheckSetting(const std::string& name, const std::string& value) {
  if (name == "runtime" && (value.empty() || BaseName(value) == "rdmashim-runtime"))
    return absl::InvalidArgumentError(ShownPath(name) + ":1: name runc or crun");
  if (name == "nvidia-driver-root" && !value.starts_with('/'))
    return absl::InvalidArgumentError(ShownPath(name) + ":1: give an absolute path");
  return absl::OkStatus();
}

std::string LogOf(const std::string& text) {
  const absl::StatusOr<policy::Policy> policy = policy::ParsePolicy(text, "");
  return policy.ok() ? policy->audit_file() : "";
}

bool IsProgram(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
         access(path.c_str(), X_OK) == 0;
}

bool IsOnPath(const std::string& program) {
  if (absl::StrContains(program, '/')) return IsProgram(program);
  const char* const path = getenv("PATH");
  const std::vector<std::string> folders = absl::StrSplit(path == nullptr ? "" : path, ':');
  return std::ranges::any_of(folders, [&](const std::string& folder) {
    return IsProgram(absl::StrCat(folder, "/", program));
  });
}

// Each of these would stop the pods of this node, though the files have no error.
absl::Status CheckOnThisNode(const SiteTexts& files, const std::string& folder) {
  const auto ceiling = files.find("policy.toml");
  const bool one_log = ceiling != files.end() && !LogOf(ceiling->second).empty();
  for (const auto& [name, text] : files) {
    if (name == "runtime" && !IsOnPath(SettingIn(text))) {
      return absl::NotFoundError(absl::StrCat(folder, "/runtime: this node has no program ",
                                              SettingIn(text), "; give its whole path"));
    }
    if (!name.ends_with(".toml") || (one_log && name != ceiling->first)) continue;
    const std::string log = LogOf(text);
    if (!log.starts_with('/') && log != policy::kSyslog) continue;
    if (const absl::Status status = audit::Destination::Check(log); !status.ok())
      return absl::FailedPreconditionError(absl::StrCat(folder, "/", name, ": ", status.message()));
  }
  return absl::OkStatus();
}

// A pod may start between two writes. The policies may name the hosts file's new nodes, and a pod
// that finds no file which enforces is only observed for the rest of its life.
int PlaceInOrder(const std::string& name, const std::string& text) {
  if (!name.ends_with(".toml")) return 0;
  return policy::ParsePolicy(text, name)->enforce() ? 1 : 2;
}

absl::Status AdoptEarlierFiles(const std::string& folder, Changes& changes) {
  const std::string list = folder + kEarlierInstallersList;
  const std::string names = ReadWholeFile(list).value_or("");
  for (const absl::string_view name : absl::StrSplit(names, '\n', absl::SkipEmpty()))
    RETURN_IF_ERROR(changes.Adopt(absl::StrCat(folder, "/", name)));
  unlink(list.c_str());
  return absl::OkStatus();
}

}  // namespace

std::string SettingIn(const std::string& text) {
  return std::string(
      absl::StripAsciiWhitespace(absl::StripPrefix(text.substr(0, text.find('\n')), "\ufeff")));
}

absl::Status CheckSiteFiles(const SiteTexts& files, const std::string& own_hosts) {
  const UniqueFd copy(memfd_create("hosts", MFD_CLOEXEC));
  std::string hosts = own_hosts;
  // The reader takes a path, and its errors name that.
  const auto as_shown = [&](const absl::Status& status) {
    return absl::StrReplaceAll(status.message(), {{hosts, ShownPath("hosts")}});
  };
  if (const auto given = files.find("hosts"); given != files.end()) {
    // A blank line, as the reader would wait for the writer of an empty file.
    if (!copy || !WriteAll(copy.get(), given->second + "\n"))
      return absl::ErrnoToStatus(errno, "cannot copy the hosts file");
    hosts = absl::StrCat("/proc/self/fd/", copy.get());
    if (const absl::Status status = policy::HostNames::Read(hosts).status(); !status.ok())
      return absl::InvalidArgumentError(as_shown(status));
  }
  for (const auto& [name, text] : files) {
    RETURN_IF_ERROR(CheckSetting(name, SettingIn(text)));
    if (!name.ends_with(".toml")) continue;
    ASSIGN_OR_RETURN(policy::Policy policy, policy::ParsePolicy(text, ShownPath(name)));
    if (hosts.empty()) continue;
    const absl::Status status = AddNamedPeers(policy[policy::Key::kPeers], std::nullopt, hosts);
    if (!status.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat(ShownPath(name), ": rdma.peers names nodes, and ", as_shown(status)));
    }
  }
  return absl::OkStatus();
}

std::string LogOfCeiling(const std::string& text) {
  const std::string log = LogOf(text);
  return log.starts_with('/') && !audit::Destination::IsInherited(log) ? log : "";
}

bool NamesOwnersIn(const std::string& folder) {
  for (std::vector<std::string> left = {folder}; !left.empty();) {
    const std::string here = left.back() + "/";
    left.pop_back();
    for (const std::string& name : ListSubfolders(here)) left.push_back(here + name);
    for (const std::string& name : ListFolder(here)) {
      if (!name.ends_with(".toml")) continue;
      const auto policy = policy::ParsePolicy(ReadWholeFile(here + name).value_or(""), name);
      if (policy.ok() &&
          std::ranges::any_of((*policy)[policy::Key::kPeers].entries, policy::NamesOwners))
        return true;
    }
  }
  return false;
}

absl::Status WriteSiteFiles(const SiteTexts& files, const std::string& folder, Changes& changes) {
  RETURN_IF_ERROR(AdoptEarlierFiles(folder, changes));
  const std::string hosts = folder + "/hosts";
  // One that the agent wrote is about to go, unless the set has it.
  RETURN_IF_ERROR(CheckSiteFiles(files, changes.Has(hosts) ? "/dev/null" : hosts));
  RETURN_IF_ERROR(CheckOnThisNode(files, folder));

  std::set<std::tuple<int, std::string, std::string>> writes;
  for (const auto& [name, text] : files) {
    const std::string path = absl::StrCat(folder, "/", name);
    const absl::StatusOr<std::string> now = ReadWholeFile(path);
    const bool is_same = now.ok() && *now == text;
    if (!is_same && !changes.Has(path) && !absl::IsNotFound(now.status())) {
      return absl::FailedPreconditionError(absl::StrCat(
          "this node has a ", path, " of its own, which may be stricter; remove one of the two"));
    }
    if (!is_same || !changes.Has(path)) writes.emplace(PlaceInOrder(name, text), path, text);
  }
  std::vector<std::string> gone = changes.Files();
  std::erase_if(gone, [&](const std::string& path) {
    return !IsWithin(path, folder) || files.contains(path.substr(folder.size() + 1));
  });

  if (!writes.empty() || !gone.empty()) RETURN_IF_ERROR(changes.Set(kUnappliedFlag, true));
  for (const auto& [place, path, text] : writes) RETURN_IF_ERROR(changes.Write(path, text));
  for (const std::string& path : gone) RETURN_IF_ERROR(changes.Undo(path));
  return changes.Set(kHasSiteFilesFlag, true);
}

}  // namespace rdmashim::agent
