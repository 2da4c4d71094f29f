#include "oci/preload_file.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/log.h"
#include "base/path.h"
#include "host/mounts.h"

namespace rdmashim::oci {
namespace {

constexpr const char* kPreloadFile = "/etc/ld.so.preload";

// The tenant chose the file, so it is read only if it is an ordinary one that the tenant can read.
std::string ReadOwnLines(const UniqueFd& file) {
  constexpr size_t kMostBytes = 1 << 16;
  struct stat status {};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      (status.st_mode & S_IROTH) == 0)
    return "";
  return ReadWholeFile(absl::StrCat("/proc/self/fd/", file.get()), kMostBytes).value_or("");
}

// An overlay would hide the mounts below `lower`, and not every file system can be a layer.
bool CanOverlay(const std::string& upper, const std::string& lower) {
  const auto is_below = [&](const host::Mount& mount) {
    return mount.point != lower && IsWithin(mount.point.native(), lower);
  };
  if (lower.find_first_of(":,\\") != std::string::npos ||
      std::ranges::any_of(host::ReadMounts(), is_below)) {
    return false;
  }
  const UniqueFd trial(syscall(SYS_fsopen, "overlay", FSOPEN_CLOEXEC));
  const std::string layers = upper + ":" + lower;
  return syscall(SYS_fsconfig, trial.get(), FSCONFIG_SET_STRING, "lowerdir", layers.c_str(), 0) ==
             0 &&
         syscall(SYS_fsconfig, trial.get(), FSCONFIG_CMD_CREATE, nullptr, nullptr, 0) == 0;
}

}  // namespace

absl::Status AddPreloadFile(const std::string& folder, OciSpec& spec) {
  const OciSpec::Origin origin = spec.OriginOf(kPreloadFile);
  UniqueFd own(open(origin.source.c_str(), O_PATH | O_CLOEXEC));
  if (!origin.rest.empty()) own = OpenInRoot(own.get(), origin.rest, O_PATH);

  const std::string etc = folder + "/etc";
  const std::string path = etc + "/ld.so.preload";
  const UniqueFd file(mkdir(etc.c_str(), 0755) == 0
                          ? open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644)
                          : -1);
  if (!file || chmod(etc.c_str(), 0755) != 0 || fchmod(file.get(), 0644) != 0 ||
      !WriteAll(file.get(),
                absl::StrCat(ReadOwnLines(own), "\n", protocol::kShimInContainer, "\n"))) {
    return absl::ErrnoToStatus(errno, "cannot write " + path);
  }

  // The runtime makes an empty file to mount on. That is not to be left in a volume.
  struct stat status {};
  const bool can_mount =
      own ? fstat(own.get(), &status) == 0 && S_ISREG(status.st_mode)
          : origin.source.empty() || (!origin.mount && access(origin.source.c_str(), W_OK) == 0);
  const std::string lower = Canonical(origin.source);
  if (can_mount) {
    spec.AddMount(path, kPreloadFile);
  } else if (origin.mount && origin.read_only && origin.rest == "/ld.so.preload" &&
             !spec.HasUserNamespace() && spec.MountLabel().empty() && CanOverlay(etc, lower)) {
    spec.ReplaceWithOverlay(*origin.mount, etc, lower);
  } else {
    Log(LogLevel::kInfo,
        "the container's /etc takes no ld.so.preload, so its setuid programs and "
        "those with file capabilities will have no devices; add an empty one to it");
  }
  return absl::OkStatus();
}

}  // namespace rdmashim::oci
