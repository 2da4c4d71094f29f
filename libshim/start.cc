// The constructor: joins the sandbox that the process is in, or starts one around it.
//
// The library is linked with -z initfirst, so this runs before any other library can start a thread
// or open a device. That is before libc's own constructor too, so getenv does not work yet.
#include <fcntl.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <string_view>
#include <utility>

#include "base/exit_status.h"
#include "confine/enter.h"
#include "control/launch.h"
#include "libshim/next.h"
#include "libshim/preload.h"
#include "libshim/process.h"
#include "libshim/refusals.h"
#include "libshim/relaunch.h"
#include "libshim/report.h"
#include "libshim/settings.h"
#include "libshim/visibility.h"
#include "protocol/call.h"
#include "protocol/handshake.h"

namespace rdmashim::shim {
namespace {

// `rdmashim doctor` reads this section from the file, to tell a shim of another build.
[[gnu::used, gnu::retain, gnu::section(".rdmashim.protocol")]] constexpr uint16_t kStamp =
    protocol::kVersion;

[[noreturn]] void Stop(std::string_view message) {
  if (!message.empty()) Report(LogLevel::kError, message);
  _exit(kFailureStatus);
}

using Path = std::array<char, PATH_MAX + 64>;

// Makes a relative RDMASHIM_POLICY absolute, in the environment too, so that it means the same to a
// descendant in another folder.
void MakeAbsolute(char** environment, const char* policy) {
  constexpr std::string_view kName = "RDMASHIM_POLICY=";
  static constinit std::array<char, PATH_MAX> entry{};
  char* const value = std::ranges::copy(kName, entry.begin()).out;
  const size_t room = entry.size() - kName.size();
  const Result size = policy[0] == '/' ? -1 : Syscall(SYS_getcwd, value, room);
  if (size <= 0 || static_cast<size_t>(size) + strlen(policy) >= room) return;
  value[size - 1] = '/';
  std::copy_n(policy, strlen(policy) + 1, value + size);
  while (*environment != policy - kName.size()) ++environment;
  *environment = entry.data();
}

// The command stands beside the library in a build tree, and at a fixed distance once installed.
void FindCommand(Path& path) {
  const char* const library = OwnPath();
  if (library == nullptr) {
    Stop("cannot tell where librdmashim.so was loaded from; use `rdmashim run`");
  }
  // The kernel resolves links here; realpath might allocate.
  const UniqueFd file(Syscall(SYS_openat, AT_FDCWD, library, O_PATH | O_CLOEXEC));
  Text link;
  link.Add("/proc/self/fd/%d", file.get());
  if (Syscall(SYS_readlinkat, AT_FDCWD, link.c_str(), path.data(), PATH_MAX) <= 0) {
    Stop("cannot read /proc/self; mount /proc");
  }
  char* const name = strrchr(path.data(), '/') + 1;
  for (const char* candidate : {"rdmashim", RDMASHIM_LIB_TO_BIN "rdmashim"}) {
    snprintf(name, static_cast<size_t>(path.end() - name), "%s", candidate);
    struct stat status {};
    if (Syscall(SYS_newfstatat, AT_FDCWD, path.data(), &status, 0) == 0 &&
        S_ISREG(status.st_mode)) {
      return;
    }
  }
}

void Finish(int status, void* /*unused*/) {
  Process::NoteExit(status);
  // The view is empty if there is no broker to tell.
  if (view != &kEmptyView && Syscall(SYS_getpid) == 1) control::FinishSandbox();
}

[[gnu::constructor]] void Start(int argc, char** argv, char** environment) {
  static constinit bool started = false;
  if (std::exchange(started, true)) return;
  const KeepErrno keep;
  // A process has room for one window, so only the first copy serves it. The loader starts just the
  // last copy ahead of other libraries, so that hands its turn on.
  if (const std::span<const Constructor> earlier = EarlierCopysConstructors(); !earlier.empty()) {
    settings.stands_by = true;
    SetUpPreload(OwnPath(), environment);
    for (const Constructor constructor : earlier) constructor(argc, argv, environment);
    return;
  }

  const confine::Filter filter = confine::OwnFilter();
  const bool confined = filter != confine::Filter::kNone;
  // A container's /etc/ld.so.preload also reaches a program that root starts there with nsenter.
  if (!confined && OwnPath() != nullptr &&
      std::string_view(OwnPath()) == protocol::kShimInContainer &&
      Variable(environment, "LD_PRELOAD") == nullptr) {
    return;
  }
  if (const char* reason = confined ? ReasonToRelaunch(argv, environment) : nullptr) {
    Path command{};
    FindCommand(command);
    Relaunch(command.data(), reason, argv, environment);
  }
  SetUpPreload(OwnPath(), environment);
  // A setuid program must not read or write files that its caller names.
  if (getauxval(AT_SECURE) != 0) environment = nullptr;
  const char* log_level = Variable(environment, "RDMASHIM_LOG");
  const std::optional<LogLevel> level = ParseLogLevel(log_level);
  if (!level) Stop(kBadLogLevel);
  settings.level = *level;
  if (const char* early_check = Variable(environment, "RDMASHIM_EARLY_CHECK")) {
    const std::string_view value = early_check;
    if (!value.empty() && value != "0" && value != "1")
      Stop("RDMASHIM_EARLY_CHECK is neither 0 nor 1; unset it");
    settings.early_check = value != "0";
  }

  const char* policy = Variable(environment, "RDMASHIM_POLICY");
  // An unset shell variable must not quietly select the default policy.
  if (policy != nullptr && *policy == '\0')
    Stop("RDMASHIM_POLICY is empty; name a policy file, or unset it for the default policy");
  Text error;
  UniqueFd rules;
  if (confined) {
    if (!control::JoinSandbox(policy, control::Named::kMaybeInherited, rules, error))
      Stop(error.view());
  } else {
    Path command{};
    FindCommand(command);
    const std::array<const char*, 2> arguments = {"--policy", policy};
    if (!control::EnterNewSandbox(command.data(), std::span(arguments).first(policy ? 2 : 0),
                                  log_level, error)) {
      Stop(error.view());
    }
    rules = control::FetchView();
  }
  settings.observes = (confined ? filter : confine::OwnFilter()) == confine::Filter::kObserving;
  if (policy != nullptr) MakeAbsolute(environment, policy);
  LoadView(rules);
  OnExit(Finish);
  pthread_atfork(nullptr, nullptr, GidCache::CloseInheritedEvents);
  WatchLostPrivilege();
}

}  // namespace
}  // namespace rdmashim::shim
