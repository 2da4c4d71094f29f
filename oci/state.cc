#include "oci/state.h"

#include <sys/stat.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/exec.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "base/fingerprint.h"
#include "base/status_macros.h"
#include "control/registry.h"
#include "control/state_folders.h"
#include "control/wire.h"
#include "tenancy/hold_store.h"

namespace rdmashim::oci {
namespace {

using control::kStateRoot;

std::string PrefixOf(const std::string& id) {
  return absl::StrFormat("%016x-", Fingerprint(id.data(), id.size()));
}

std::vector<std::string> FoldersNamed(const std::string& prefix) {
  std::vector<std::string> folders;
  for (const std::string& name : ListFolder(kStateRoot)) {
    if (name.starts_with(prefix)) folders.push_back(absl::StrCat(kStateRoot, "/", name));
  }
  return folders;
}

bool HasRoot(const std::string& folder, const std::string& root) {
  return ReadAttribute(folder + "/root") == nlohmann::json(root).dump();
}

}  // namespace

// Both folders have mode 0711, or a container with a user namespace could not reach its mounts.
absl::StatusOr<std::string> MakeStateFolder(const std::string& id, const std::string& root,
                                            UniqueFd& lock) {
  std::string folder = absl::StrCat(kStateRoot, "/", PrefixOf(id), "XXXXXX");
  mkdir(kStateRoot, 0711);
  if (mkdtemp(folder.data()) == nullptr || chmod(folder.c_str(), 0711) != 0)
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot make a folder in ", kStateRoot));
  ASSIGN_OR_RETURN(lock, control::LockFolder(folder));
  RETURN_IF_ERROR(WriteJson(folder + "/root", root));
  return folder;
}

std::vector<std::string> StateFolders(const std::string& id) { return FoldersNamed(PrefixOf(id)); }

absl::StatusOr<std::string> BundleOf(const RuntimeLine& line, const std::string& id) {
  const auto state = nlohmann::json::parse(OutputOf(line.Command({"state", id})), nullptr, false);
  if (state.is_object()) return state.value("bundle", "");
  return absl::NotFoundError("the runtime does not know this container; check its id and --root");
}

std::string FolderOfPod(const std::string& pod_id, const std::string& root) {
  if (pod_id.empty()) return "";
  const std::vector<std::string> folders = StateFolders(pod_id);
  const auto found =
      std::ranges::find_if(folders, [&](const std::string& one) { return HasRoot(one, root); });
  return found == folders.end() ? "" : *found;
}

absl::Status MarkAsInPod(const std::string& folder, const std::string& lifeline) {
  return WritePrivateFile(folder + "/in-pod", lifeline);
}

bool AnyPodIsEnforced() {
  return std::ranges::any_of(FoldersNamed(""), [](const std::string& folder) {
    return Exists(folder + "/in-pod") && !IsObserved(folder);
  });
}

void RemoveFoldersOfEndedPods() {
  for (const std::string& folder : FoldersNamed("")) {
    const std::string lifeline = ReadAttribute(folder + "/in-pod");
    if (!lifeline.empty() && !Exists(lifeline) && control::AwaitUnlocked(folder, 0))
      control::RemoveFolder(folder);
  }
}

absl::Status MarkAsObserved(const std::string& folder) {
  return WritePrivateFile(folder + "/observed", "");
}

bool IsObserved(const std::string& folder) {
  return !folder.empty() && Exists(folder + "/observed");
}

void RemoveStaleFolders(const std::string& id, const std::string& root) {
  for (const std::string& folder : StateFolders(id)) {
    if (HasRoot(folder, root) && control::AwaitUnlocked(folder, 0)) RemoveStateFolder(folder);
  }
}

void RemoveStateFolder(const std::string& folder) {
  control::AwaitUnlocked(folder, 5);
  const pid_t broker = PeerOf(control::Connect(folder + control::kSocketName).get()).pid;
  if (broker > 0 && !Exists(folder + "/in-pod") && kill(broker, SIGKILL) == 0)
    control::AwaitUnlocked(folder, 5);
  control::RemoveFolder(folder);
  tenancy::ForgetEnded();
}

absl::Status WriteJson(const std::string& path, const nlohmann::json& json) {
  return WritePrivateFile(path, json.dump());
}

UniqueFd CallBrokerOf(const std::string& folder, const RuntimeLine& line) {
  UniqueFd link = control::Connect(folder + control::kSocketName);
  const std::string theirs = absl::StrCat("/proc/", PeerOf(link.get()).pid, "/exe");
  struct stat old {};
  struct stat own {};
  if (stat(theirs.c_str(), &old) != 0 || stat("/proc/self/exe", &own) != 0 ||
      (old.st_dev == own.st_dev && old.st_ino == own.st_ino)) {
    return link;
  }
  RuntimeLine::Words command = {theirs};
  // An `exec` has no use for the option.
  for (const std::string& name : line.policies()) {
    if (line.subcommand() != "exec") command.push_back("--rdmashim-policy=" + name);
  }
  command.insert(command.end(), line.given().begin(), line.given().end());
  _exit(Exec(command));
}

}  // namespace rdmashim::oci
