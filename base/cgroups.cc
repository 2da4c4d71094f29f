#include "base/cgroups.h"

#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <vector>

#include <fcntl.h>
#include <sys/stat.h>
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/signals.h"

namespace rdmashim {

std::string CgroupOf(pid_t process, const std::string& controller) {
  std::string folder;
  const std::string text = ReadWholeFile(absl::StrCat("/proc/", process, "/cgroup")).value_or("");
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::string path = fields[2] == "/" ? "" : fields[2];
    if (absl::StrContains(fields[1], controller))
      return absl::StrCat(kCgroupMount, "/", fields[1], path);
    if (fields[1].empty()) folder = kCgroupMount + path;
  }
  return folder;
}

absl::Status MoveToCgroup(pid_t process, const std::string& folder) {
  mkdir(folder.c_str(), 0755);
  const UniqueFd members(open((folder + "/cgroup.procs").c_str(), O_WRONLY | O_CLOEXEC));
  if (members && WriteAll(members.get(), absl::StrCat(process))) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot enter the cgroup " + folder);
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
