#include "slurm/guard.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/netlink.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/cgroups.h"
#include "base/daemonize.h"
#include "base/failure.h"
#include "base/files.h"
#include "base/path.h"
#include "base/threads.h"
#include "control/state_folders.h"
#include "slurm/job_folder.h"

namespace rdmashim::slurm {
namespace {

// While it exists, rdmashim-guard.service sets the guard at boot, before users' code can run.
constexpr const char* kBootMark = "/var/lib/rdmashim/guarded";

// On a file that no user can open, and so none can hold.
absl::StatusOr<UniqueFd> LockGuard() {
  constexpr const char* kPath = "/run/rdmashim-guard.lock";
  UniqueFd lock(open(kPath, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (lock && TEMP_FAILURE_RETRY(flock(lock.get(), LOCK_EX)) == 0) return lock;
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot lock ", kPath));
}

// Under the lock, so that an older reading of the numbers never replaces a newer.
absl::StatusOr<confine::JobCgroups> AttachForThisHost(const ExemptUsers& exempt) {
  return confine::AttachDeviceProgram(confine::ClassifyNumbers(host::DeviceNumbers::Read()),
                                      exempt.ranges);
}

// If it dies the program stays, and new numbers stay shut until the next job starts another.
[[noreturn]] void Watch(const UniqueFd& uevents, const UniqueFd& files, ExemptUsers exempt) {
  prctl(PR_SET_NAME, "rdmashim-guard");
  std::array<pollfd, 2> sources = {{{uevents.get(), POLLIN, 0}, {files.get(), POLLIN, 0}}};
  std::array<char, 8192> unread;
  const auto update = [&] {
    const absl::StatusOr<UniqueFd> lock = LockGuard();
    return lock.ok() && AttachForThisHost(exempt).ok();
  };
  while (true) {
    for (const char* folder : {"/etc", "/etc/rdmashim"}) {
      inotify_add_watch(files.get(), folder, IN_CLOSE_WRITE | IN_MOVE | IN_CREATE | IN_DELETE);
    }
    // The numbers come first, as looking a user up can wait for a directory's server.
    bool done = update();
    const ExemptUsers before = std::exchange(exempt, ExemptUsers::Read());
    if (exempt.ranges != before.ranges) done = update();
    // A user who is not found may be one whose directory's server is down.
    const int retry_milliseconds = !done ? 1000 : !exempt.status.ok() ? 30'000 : -1;
    poll(sources.data(), sources.size(), retry_milliseconds);
    for (const pollfd& source : sources) {
      while (read(source.fd, unread.data(), unread.size()) > 0) {
      }
    }
  }
}

absl::Status StartWatcher(const ExemptUsers& exempt) {
  const UniqueFd uevents(
      socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_KOBJECT_UEVENT));
  const sockaddr_nl from_kernel = {AF_NETLINK, 0, 0, 1};
  const UniqueFd files(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
  const bool listens =
      uevents && files &&
      bind(uevents.get(), reinterpret_cast<const sockaddr*>(&from_kernel), sizeof from_kernel) == 0;
  std::array<int, 2> ends = {-1, -1};
  const pid_t watcher = listens && pipe(ends.data()) == 0 ? fork() : -1;
  if (watcher < 0) return absl::ErrnoToStatus(errno, "cannot start the guard's watcher");
  if (watcher == 0) {
    setsid();
    // A login may have started it, under that user's limits.
    for (const auto& [resource, most] :
         {std::pair(RLIMIT_CPU, RLIM_INFINITY), {RLIMIT_NOFILE, 1024}}) {
      const rlimit limit = {most, most};
      setrlimit(resource, &limit);
    }
    RaiseLimits();
    BlockAllSignals();
    Detach(OpenFdsBut({uevents.get(), files.get()}));
    PointAtNull(STDERR_FILENO);
    Watch(uevents, files, exempt);
  }
  // slurmd kills a prolog's process group as that ends, so wait until the watcher has left it.
  close(ends[1]);
  char none = 0;
  std::ignore = TEMP_FAILURE_RETRY(read(UniqueFd(ends[0]).get(), &none, 1));
  // Out of slurmd's cgroup, which a restart may empty.
  absl::Status status = MoveToCgroup(watcher, confine::kWatcherCgroup);
  if (!status.ok()) kill(watcher, SIGKILL);
  return status;
}

// Its cgroup stays for as long as the program is attached, as the sign by which the package's
// removal knows to lift the guard.
bool EndWatcher() {
  WritePrivateFile(absl::StrCat(confine::kWatcherCgroup, "/cgroup.kill"), "1").IgnoreError();
  for (int waits = 0; waits < 500 && WatcherRuns(); ++waits) usleep(10'000);
  return !WatcherRuns();
}

absl::Status LiftGuard() {
  const absl::StatusOr<UniqueFd> lock = LockGuard();
  if (!lock.ok()) return lock.status();
  for (const std::string& name : ListFolder(control::kStateRoot)) {
    const std::string folder = absl::StrCat(control::kStateRoot, "/", name);
    if (!folder.starts_with(kJobFolder)) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("job ", folder.substr(strlen(kJobFolder)),
                     " is on this node, and the guard is what confines it; drain the node first"));
  }
  if (!EndWatcher()) return absl::UnavailableError("the guard's watcher does not end; try again");
  if (Exists(kBootMark) && unlink(kBootMark) != 0)
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot remove ", kBootMark));
  rmdir(ParentOf(kBootMark).c_str());
  absl::Status status = confine::DetachDeviceProgram();
  if (status.ok()) RemoveCgroup(confine::kWatcherCgroup);
  return status;
}

}  // namespace

bool RemoveCgroup(const std::string& folder) {
  WritePrivateFile(folder + "/cgroup.kill", "1").IgnoreError();
  for (int waits = 0; waits < 500 && rmdir(folder.c_str()) != 0 && errno == EBUSY; ++waits)
    usleep(10'000);
  return !Exists(folder);
}

bool WatcherRuns() {
  return !ReadAttribute(absl::StrCat(confine::kWatcherCgroup, "/cgroup.procs")).empty();
}

absl::StatusOr<confine::JobCgroups> SetGuard(const ExemptUsers& exempt) {
  if (struct statfs mount{};
      statfs(kCgroupMount, &mount) != 0 || mount.f_type != CGROUP2_SUPER_MAGIC) {
    return absl::FailedPreconditionError(
        "this node does not use cgroup v2, which rdmashim needs under Slurm; ask its "
        "administrator");
  }
  const absl::StatusOr<UniqueFd> lock = LockGuard();
  if (!lock.ok()) return lock.status();
  mkdir(confine::kWatcherCgroup, 0755);
  absl::StatusOr<confine::JobCgroups> jobs = AttachForThisHost(exempt);
  if (!jobs.ok() || WatcherRuns()) return jobs;
  // A node that cannot keep the mark keeps no user's crontab or units through a boot either.
  mkdir(ParentOf(kBootMark).c_str(), 0755);
  WritePrivateFile(kBootMark, "").IgnoreError();
  if (absl::Status status = StartWatcher(exempt); !status.ok()) return status;
  return jobs;
}

int Guard(bool lift) {
  if (getuid() != 0) return Fail("only root may set or lift the guard; use sudo");
  FillStandardFds();
  if (lift) {
    if (const absl::Status status = LiftGuard(); !status.ok()) return Fail(status);
    std::cout << "This node has no guard now. With the plug-in, slurmd sets it again.\n";
    return 0;
  }
  // The running watcher may be an earlier release's.
  if (const absl::StatusOr<UniqueFd> lock = LockGuard(); lock.ok()) EndWatcher();
  const ExemptUsers exempt = ExemptUsers::Read();
  if (const absl::Status status = SetGuard(exempt).status(); !status.ok()) return Fail(status);
  std::cout
      << "This node is guarded: outside a job, only root and the exempt users open a device.\n"
      << std::flush;
  if (!Exists(kBootMark)) {
    return Fail(absl::StrCat(kBootMark,
                             " cannot be written, so after a boot the node has no guard until "
                             "slurmd starts; make room there"));
  }
  return exempt.status.ok() ? 0 : Fail(exempt.status);
}

}  // namespace rdmashim::slurm
