#include "oci/bundle.h"

#include <sys/stat.h>
#include <sys/xattr.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "oci/preload_file.h"
#include "oci/state.h"

namespace rdmashim::oci {
namespace {

bool IsAsOnHost(const host::HostNode& node) {
  struct stat own {};
  return stat(node.source().c_str(), &own) == 0 && own.st_rdev == node.number &&
         (own.st_mode & 0666) == node.mode && own.st_uid == node.user && own.st_gid == node.group;
}

// Libraries find their devices by stat. These are the real numbers in a mount where none opens.
absl::Status AddInertNodes(const std::string& folder, const std::vector<host::HostNode>& nodes,
                           OciSpec& spec) {
  for (const host::HostNode& node : nodes) {
    // fuser and lsof match an fd to a path by inode, and the broker opens the host's. A copy is
    // needed only to show another owner, mode or SELinux label.
    if (IsAsOnHost(node) && spec.MountLabel().empty()) {
      spec.AddMount(node.source(), node.path);
      continue;
    }
    const std::string file = absl::StrCat(folder, "/node-", node.number);
    if (mknod(file.c_str(), S_IFCHR, node.number) != 0 ||
        chown(file.c_str(), node.user, node.group) != 0 || chmod(file.c_str(), node.mode) != 0) {
      return absl::ErrnoToStatus(errno, "cannot make " + file);
    }
    spec.AddMount(file, node.path);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteBundle(const std::string& folder, const control::Plan& plan,
                         const std::string& shim, bool with_shim, OciSpec& spec) {
  namespace fs = std::filesystem;
  fs::copy_file(shim, ShimIn(folder));
  fs::permissions(ShimIn(folder), fs::perms(0555));
  RETURN_IF_ERROR(WriteJson(DeviceRulesIn(folder), spec.DeviceRules()));
  spec.RemoveDevices({host::AllNodes(), plan.guarded});
  RETURN_IF_ERROR(spec.GuardMounts(plan.hidden_folders));
  if (with_shim) {
    // /run is often noexec, which a user namespace cannot undo. A mount keeps its file too, if an
    // upgrade replaces it and does not write into it.
    spec.AddMount(spec.HasUserNamespace() ? plan.installed_shim : ShimIn(folder),
                  protocol::kShimInContainer);
    spec.Preload();
    RETURN_IF_ERROR(AddPreloadFile(folder, spec));
  }
  spec.AddHook({plan.command, kHookSubcommand, folder});
  RETURN_IF_ERROR(AddInertNodes(folder, plan.shown, spec));
  if (const std::string label = spec.MountLabel(); !label.empty()) {
    for (const fs::path& file : fs::recursive_directory_iterator(folder)) {
      lsetxattr(file.c_str(), "security.selinux", label.c_str(), label.size() + 1, 0);
    }
  }
  return WriteJson(folder + "/config.json", spec.json());
}

}  // namespace rdmashim::oci
