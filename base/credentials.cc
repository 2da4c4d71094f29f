#include "base/credentials.h"

#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/capabilities.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "base/threads.h"

namespace rdmashim {
namespace {

bool SharesUserNamespace(pid_t thread) {
  struct stat ours {};
  struct stat theirs {};
  if (stat("/proc/self/ns/user", &ours) != 0) return errno == ENOENT;  // built without them
  return stat(absl::StrCat("/proc/", thread, "/ns/user").c_str(), &theirs) == 0 &&
         ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

std::vector<gid_t> OwnGroups() {
  std::vector<gid_t> groups(static_cast<size_t>(getgroups(0, nullptr)));
  groups.resize(static_cast<size_t>(getgroups(static_cast<int>(groups.size()), groups.data())));
  return groups;
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Read(pid_t thread) {
  const std::string path = absl::StrCat("/proc/", thread, "/status");
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path));

  // The program chooses its name, but the kernel escapes any newline in it.
  const auto words = [&](absl::string_view key) -> std::vector<absl::string_view> {
    const size_t line = text.find(absl::StrCat("\n", key, ":"));
    if (line == std::string::npos) return {};
    const absl::string_view rest = absl::string_view(text).substr(line + key.size() + 2);
    return absl::StrSplit(rest.substr(0, rest.find('\n')), absl::ByAnyChar(" \t"),
                          absl::SkipEmpty());
  };
  const auto last = [&](absl::string_view key) {
    const std::vector<absl::string_view> all = words(key);
    return all.empty() ? absl::string_view() : all.back();
  };

  Credentials caller;
  bool parsed = absl::SimpleAtoi(last("Tgid"), &caller.process) &&
                absl::SimpleAtoi(last("PPid"), &caller.parent) &&
                absl::SimpleAtoi(last("Uid"), &caller.fsuid) &&
                absl::SimpleAtoi(last("Gid"), &caller.fsgid) &&
                absl::SimpleHexAtoi(last("CapEff"), &caller.capabilities);
  for (const absl::string_view group : words("Groups")) {
    parsed &= absl::SimpleAtoi(group, &caller.groups.emplace_back());
  }
  if (!parsed) return absl::InternalError("cannot parse " + path);
  if (!absl::SimpleAtoi(last("Seccomp_filters"), &caller.seccomp_filters))
    caller.seccomp_filters = 0;
  // A leader that exits before the other threads is a zombie too. A released task has no threads.
  caller.exited = (last("State") == "(zombie)" || last("State") == "(dead)") &&
                  (last("Threads") == "1" || last("Threads") == "0");
  // NSpid has the thread's id in each namespace, from that of this /proc down to its own.
  caller.shares_pids = words("NSpid").size() == 1;
  if (caller.capabilities != 0 && !SharesUserNamespace(thread)) caller.capabilities = 0;
  return caller;
}

bool Credentials::Impersonate(const std::function<void()>& work) const {
  if (fsuid == geteuid() && fsgid == getegid() && groups == OwnGroups() &&
      (EffectiveCapabilities() & ~capabilities) == 0) {
    work();
    return true;
  }
  bool ran = false;
  OnScratchThread([&] {
    // Use the system call, as glibc's setgroups changes every thread.
    if (groups != OwnGroups() && syscall(SYS_setgroups, groups.size(), groups.data()) != 0) return;
    setfsgid(fsgid);
    setfsuid(fsuid);
    prctl(PR_SET_DUMPABLE, 0);  // those two reset it to fs.suid_dumpable
    if (static_cast<gid_t>(setfsgid(static_cast<gid_t>(-1))) != fsgid ||
        static_cast<uid_t>(setfsuid(static_cast<uid_t>(-1))) != fsuid ||
        !DropCapabilities(~capabilities)) {
      return;
    }
    work();
    ran = true;
  });
  return ran;
}

bool OnlyBrokerHas(int capability, pid_t thread) {
  const uint64_t bit = CapabilityBit(capability);
  if ((EffectiveCapabilities() & bit) == 0) return false;
  const absl::StatusOr<Credentials> caller = Credentials::Read(thread);
  return !caller.ok() || (caller->capabilities & bit) == 0;
}

bool HasThread(pid_t process, pid_t thread) {
  return syscall(SYS_tgkill, process, thread, 0) == 0 || errno == EPERM;
}

bool IsGone(pid_t thread) { return kill(thread, 0) != 0 && errno == ESRCH; }

}  // namespace rdmashim
