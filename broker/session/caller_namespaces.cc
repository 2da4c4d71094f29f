#include "broker/session/caller_namespaces.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/credentials.h"
#include "base/files.h"
#include "host/mounts.h"

namespace rdmashim::broker {

bool HasNodeInRoot(pid_t thread, const std::string& path, const std::string& source) {
  struct stat node {};
  if (stat(source.c_str(), &node) != 0) return false;
  const std::string folder = absl::StrCat("/proc/", thread);
  if (const UniqueFd root(open((folder + "/root").c_str(), O_PATH | O_CLOEXEC)); root) {
    return NodeNumber(OpenInRoot(root.get(), path, O_PATH).get()) == node.st_rdev;
  }
  // Opening a process's root takes ptrace access, but anyone may read which mounts lie below it.
  const std::string device = absl::StrCat(major(node.st_dev), ":", minor(node.st_dev));
  return std::ranges::count(host::ParseMounts(ReadWholeFile(folder + "/mountinfo").value_or("")),
                            device, &host::Mount::device) != 0;
}

// Each namespace has its own inodes in /proc/PID/net, which unlike /proc/PID/ns anyone may see.
bool SharesNetwork(pid_t thread) {
  static const auto own = InodeOf("/proc/self/net/dev");  // it is settled before any call is served
  return InodeOf(absl::StrCat("/proc/", thread, "/net/dev")) == own;
}

bool SharesPids(pid_t thread) {
  const absl::StatusOr<Credentials> caller = Credentials::Read(thread);
  return caller.ok() && caller->shares_pids;
}

}  // namespace rdmashim::broker
