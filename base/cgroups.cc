#include "base/cgroups.h"

#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <sstream>

#include <fcntl.h>
#include <sys/stat.h>
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/signals.h"
#include "base/status_macros.h"

namespace rdmashim {
namespace {

absl::Status EnterCgroup(pid_t process, const std::string& folder) {
  const UniqueFd members(open((folder + "/cgroup.procs").c_str(), O_WRONLY | O_CLOEXEC));
  if (members && WriteAll(members.get(), absl::StrCat(process))) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot enter the cgroup " + folder);
}

// `controllers` is the second field of a line of /proc/PID/cgroup.
std::string MountOf(absl::string_view controllers) {
  if (!controllers.empty())
    return absl::StrCat(kCgroupMount, "/", absl::StripPrefix(controllers, "name="));
  // Beside v1's hierarchies, systemd mounts v2's in a folder of its own.
  return absl::StrCat(kCgroupMount,
                      Exists(absl::StrCat(kCgroupMount, "/cgroup.procs")) ? "" : "/unified");
}

}  // namespace

std::string CgroupsOf(pid_t thread) {
  return ReadWholeFile(absl::StrCat("/proc/", thread, "/cgroup")).value_or("");
}

std::string CgroupOf(pid_t process, const std::string& controller) {
  std::string folder;
  const std::string text = CgroupsOf(process);
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::string path = fields[2] == "/" ? "" : fields[2];
    if (absl::StrContains(absl::StrCat(",", fields[1], ","), absl::StrCat(",", controller, ",")))
      return absl::StrCat(kCgroupMount, "/", fields[1], path);
    if (fields[1].empty()) folder = kCgroupMount + path;
  }
  return folder;
}

std::vector<pid_t> ProcessesIn(const std::string& folder) {
  std::vector<pid_t> processes;
  for (std::vector<std::string> left(folder.empty() ? 0 : 1, folder); !left.empty();) {
    const std::string cgroup = std::move(left.back());
    left.pop_back();
    std::istringstream list(ReadWholeFile(cgroup + "/cgroup.procs").value_or(""));
    for (pid_t process = 0; list >> process;) processes.push_back(process);
    for (const std::string& name : ListSubfolders(cgroup))
      left.push_back(absl::StrCat(cgroup, "/", name));
  }
  return processes;
}

absl::Status MoveToCgroup(pid_t process, const std::string& folder) {
  mkdir(folder.c_str(), 0755);
  return EnterCgroup(process, folder);
}

absl::Status MoveChildToCgroups(pid_t child, const std::string& cgroups) {
  const std::string own = CgroupsOf(getpid());
  if (cgroups == own) return absl::OkStatus();
  const std::vector<std::string> joined = absl::StrSplit(own, '\n');
  for (const absl::string_view line : absl::StrSplit(cgroups, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || std::ranges::count(joined, line) != 0) continue;
    // A cgroup outside this process's namespace begins with "/..", and has no folder.
    if (absl::StartsWith(fields[2] + "/", "/../")) break;
    RETURN_IF_ERROR(EnterCgroup(child, MountOf(fields[1]) + fields[2]));
  }
  if (!cgroups.empty() && CgroupsOf(child) == cgroups) return absl::OkStatus();
  return absl::NotFoundError("cannot find the cgroup in /proc and /sys/fs/cgroup");
}

Result RunInCgroup(int members, absl::FunctionRef<Result()> work) {
  struct Errand {
    int members;
    absl::FunctionRef<Result()> work;
    Result result = -EIO;  // if it is killed
    alignas(16) std::array<char, 16384> stack{};
  } errand = {members, work};
  const auto run = [](void* pointer) {
    Errand& own = *static_cast<Errand*>(pointer);
    own.result = syscall(SYS_write, own.members, "0", 1L) == 1 ? own.work() : -errno;
    return 0;
  };
  const BlockedSignals blocked;
  const int child = clone(run, errand.stack.end(), CLONE_VM | CLONE_FILES | CLONE_VFORK, &errand);
  if (child < 0) return -errno;
  waitpid(child, nullptr, __WCLONE);
  return errand.result;
}

}  // namespace rdmashim
