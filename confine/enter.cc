#include "confine/enter.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include <sys/mman.h>
#include "base/capabilities.h"
#include "base/fd_passing.h"
#include "base/fingerprint.h"
#include "base/limits.h"
#include "base/proc_folder.h"
#include "base/spawn.h"
#include "protocol/call.h"

namespace rdmashim::confine {
namespace {

using protocol::Confinement;

// Not strerror, which may load a message catalogue.
const char* Reason() {
  static constinit std::array<char, 64> buffer{};
  return strerror_r(errno, buffer.data(), buffer.size());
}

void CannotReadProc(Text& error) {
  error.Add("cannot read /proc/self: %s%s", Reason(),
            errno == EMFILE ? LimitRemedy(errno) : "; mount /proc");
}

UniqueFd OpenReadOnly(const char* path, int flags = 0) {
  return UniqueFd(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | flags));
}

bool IsRdmaNetlink(int socket) {
  const auto option = [socket](int name) {
    int value = -1;
    socklen_t size = sizeof value;
    syscall(SYS_getsockopt, socket, SOL_SOCKET, name, &value, &size);
    return value;
  };
  return option(SO_DOMAIN) == AF_NETLINK && option(SO_PROTOCOL) == NETLINK_RDMA;
}

// The program opened these itself, before it was confined, so they would accept its writes.
bool CloseInheritedNodes(const Confinement& confinement) {
  return ForEachNumber("/proc/self/fd", [&](int fd) {
    struct stat status {};
    if (syscall(SYS_fstat, fd, &status) != 0) return;
    const auto is_it = [&](const auto& pattern) { return pattern.Matches(status.st_rdev); };
    if (S_ISSOCK(status.st_mode)
            ? IsRdmaNetlink(fd)
            : S_ISCHR(status.st_mode) && std::ranges::any_of(confinement.Guarded(), is_it)) {
      syscall(SYS_close, fd);
    }
  });
}

long Ask(protocol::Op op, uint64_t operand, int fd = -1) {
  return TEMP_FAILURE_RETRY(syscall(SYS_ioctl, fd, uint64_t{protocol::kCallRequest}, operand,
                                    protocol::Selector{.op = op}.Pack(), 0L, 0L));
}

bool Put(const UniqueFd& file, const char* data, size_t size) {
  return syscall(SYS_write, file.get(), data, size) == static_cast<long>(size);
}

// Reads it once, as it may be a pipe. Returns its fingerprint, or 0 if it cannot.
uint64_t CopyPolicy(const char* path, const UniqueFd& copy) {
  const UniqueFd file = OpenReadOnly(path, O_NONBLOCK);
  syscall(SYS_fcntl, file.get(), F_SETFL, 0L);
  uint64_t hash = Fingerprint(nullptr, 0);
  std::array<char, 4096> chunk;
  constexpr size_t kLargestPolicy = 1 << 20;
  for (size_t total = 0; total <= kLargestPolicy;) {
    const long size = TEMP_FAILURE_RETRY(syscall(SYS_read, file.get(), chunk.data(), chunk.size()));
    if (size == 0) return hash;
    if (size < 0 || !Put(copy, chunk.data(), static_cast<size_t>(size))) break;
    hash = Fingerprint(chunk.data(), static_cast<uint64_t>(size), hash);
    total += static_cast<size_t>(size);
  }
  return 0;
}

// A memfd for Op::kNarrow, as far as the policy's text.
UniqueFd BeginRequest(std::span<const char* const> options) {
  UniqueFd request(syscall(SYS_memfd_create, "rdmashim-policy", MFD_CLOEXEC));
  const bool written = std::ranges::all_of(
      options, [&](const char* word) { return Put(request, word, strlen(word) + 1); });
  return written && Put(request, "", 1) ? std::move(request) : UniqueFd();
}

// Returns 0 or an errno. It explains each but EXDEV.
int SendRequest(const UniqueFd& request, Text& error) {
  if (Ask(protocol::Op::kNarrow, 0, request.get()) == 0) return 0;
  const int cause = errno;
  if (cause == protocol::kVersionMismatch) {
    error.Add(
        "already in a sandbox, whose broker is of another version and cannot take this policy or "
        "these devices; use the same release of rdmashim inside it as outside");
    return cause;
  }
  std::array<char, 900> why{};
  if (cause == EINVAL && syscall(SYS_pread64, request.get(), why.data(), why.size() - 1, 0L) > 0) {
    error.Add("%s", why.data());
    return cause;
  }
  return EXDEV;
}

bool StartBroker(const char* program, std::span<const char* const> arguments, const char* log_level,
                 UniqueFd& channel, Text& error) {
  std::array<int, 2> pair{};
  if (syscall(SYS_socketpair, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data()) != 0) {
    error.Add("cannot make a socket for the broker: %s; raise `ulimit -n`", Reason());
    return false;
  }
  channel = UniqueFd(pair[0]);
  const UniqueFd theirs(pair[1]);

  Text number;
  number.Add("%d", theirs.get());
  std::array<const char*, 256> argv = {"rdmashim", "broker", number.c_str()};
  constexpr size_t kFixed = 3;
  if (arguments.size() >= argv.size() - kFixed) {
    error.Add("too many options; list the devices in a policy file");
    return false;
  }
  std::ranges::copy(arguments, argv.begin() + kFixed);
  Text level;
  level.Add("RDMASHIM_LOG=%s", log_level == nullptr ? "" : log_level);
  const std::array<const char*, 2> environment = {level.c_str(), nullptr};

  if (!SpawnOrphan(program, argv.data(), environment.data(), theirs.get())) {
    const char* const remedy = LimitRemedy(errno);
    error.Add("cannot start the broker %s: %s%s", program, Reason(),
              *remedy != '\0'
                  ? remedy
                  : "; keep rdmashim and librdmashim.so as they were built or installed");
    return false;
  }
  return true;
}

}  // namespace

bool IsConfined() {
  const auto says_so = [](long result) { return result < 0 && errno == protocol::kConfinedErrno; };
  // A later filter of the program's own may answer the ioctl first, and a second sandbox would then
  // be started inside this one. munmap is the fallback, as no program can load without it.
  return says_so(syscall(SYS_ioctl, -1, uint64_t{protocol::kProbeRequest}, 0L)) ||
         (errno != EBADF && says_so(syscall(SYS_munmap, protocol::kProbeAddress, 0L)));
}

UniqueFd Confine(const Confinement& confinement, int ruleset, Text& error) {
  // Landlock and capabilities apply to one thread only.
  int threads = 0;
  if (!ForEachNumber("/proc/self/task", [&](int /*tid*/) { ++threads; })) {
    CannotReadProc(error);
    return {};
  }
  if (threads != 1) {
    error.Add(
        "the process already has %d threads, which cannot all be confined; use `rdmashim run`, as "
        "the library was loaded late or another's constructor ran first",
        threads);
    return {};
  }
  if (syscall(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) != 0 ||
      !DropCapabilities(kForbiddenCapabilities)) {
    error.Add("cannot give up privileges: %s; allow prctl and capset", Reason());
    return {};
  }
  if (confinement.landlock && syscall(SYS_landlock_restrict_self, ruleset, 0) != 0) {
    error.Add("cannot apply the Landlock ruleset: %s; allow landlock_restrict_self", Reason());
    return {};
  }
  return InstallFilter(confinement, error);
}

UniqueFd InstallFilter(const Confinement& confinement, Text& error) {
  if (!CloseInheritedNodes(confinement)) {
    CannotReadProc(error);
    return {};
  }
  const sock_fprog program{confinement.instructions,
                           const_cast<sock_filter*>(confinement.filter.data())};
  // Before Linux 5.16, a filter otherwise turns on speculation barriers that slow the program.
  constexpr unsigned kFlags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
  UniqueFd listener(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, kFlags, &program));
  if (!listener) {
    error.Add("cannot install a seccomp listener: %s; %s", Reason(),
              errno == EBUSY ? "another supervisor has one here, so run outside it"
                             : "this needs Linux 5.14 or later, with seccomp allowed");
  }
  return listener;
}

bool EnterNewSandbox(const char* program, std::span<const char* const> arguments,
                     const char* log_level, Text& error) {
  UniqueFd channel;
  if (!StartBroker(program, arguments, log_level, channel, error)) return false;

  Confinement confinement{};
  UniqueFd ruleset;
  if (!ReceiveWithFd(channel.get(), &confinement, sizeof confinement, ruleset) ||
      confinement.version != protocol::kVersion) {
    error.Add(
        "the broker %s died, or is of another version; check `ulimit -v` and `ulimit -n`, or "
        "reinstall rdmashim",
        program);
    return false;
  }
  if (confinement.instructions == 0) return false;

  const UniqueFd listener = Confine(confinement, ruleset.get(), error);
  if (!listener) return false;
  char byte = 0;
  UniqueFd none;
  if (!SendWithFd(channel.get(), &byte, 1, listener.get()) ||
      !ReceiveWithFd(channel.get(), &byte, 1, none)) {
    error.Add("the broker %s died before it served; check the limits on threads and fds", program);
    return false;
  }
  return true;
}

void FinishSandbox() { Ask(protocol::Op::kFinish, 0); }

UniqueFd FetchView() { return UniqueFd(Ask(protocol::Op::kView, 0)); }

bool ShowsNewFolder(uint64_t inode) { return Ask(protocol::Op::kLookupFolder, inode) == 0; }

bool ObeysPolicyAt(const char* path) {
  return static_cast<bool>(UniqueFd(Ask(protocol::Op::kHello, Fingerprint(path, strlen(path)))));
}

bool JoinSandbox(const char* policy, Named named, UniqueFd& view, Text& error) {
  // With a dead broker the process is confined all the same, and is told when it wants a device.
  // A broker of another version does not say whether it obeys a policy that is named anew.
  const auto differs = [&](uint64_t fingerprint) {
    view = UniqueFd(Ask(protocol::Op::kHello, fingerprint));
    return !view && (errno == EXDEV || (errno == protocol::kVersionMismatch && fingerprint != 0 &&
                                        named == Named::kAnew));
  };
  if (policy == nullptr) return !differs(0);
  // A sandbox exports an absolute path. A relative one means another file in each folder.
  if (named == Named::kMaybeInherited && policy[0] == '/' &&
      !differs(Fingerprint(policy, strlen(policy)))) {
    return true;
  }
  const UniqueFd request = BeginRequest(std::array{"--policy", policy});
  const uint64_t fingerprint = CopyPolicy(policy, request);
  if (!differs(fingerprint == 0 ? 1 : fingerprint)) return true;
  const int refusal = fingerprint == 0 ? EXDEV : SendRequest(request, error);
  if (refusal == EXDEV) {
    error.Add(
        "already in a sandbox, whose policy is not %s%s; name no policy to join it, or start "
        "outside it",
        policy, fingerprint == 0 ? ", which cannot be read" : "");
  }
  return refusal == 0 && !differs(0);
}

bool NarrowDevices(std::span<const char* const> options, Text& error) {
  const int refusal = SendRequest(BeginRequest(options), error);
  if (refusal == EXDEV) {
    error.Add(
        "already in a sandbox, whose devices cannot be changed; leave --device and --gpu out to "
        "join it, or start outside it");
  }
  return refusal == 0;
}

}  // namespace rdmashim::confine
