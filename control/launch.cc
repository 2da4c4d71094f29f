#include "control/launch.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "base/fingerprint.h"
#include "base/limits.h"
#include "base/spawn.h"
#include "control/join.h"
#include "protocol/call.h"

namespace rdmashim::control {
namespace {

long Ask(protocol::Op op, uint64_t operand, int fd = -1) {
  return TEMP_FAILURE_RETRY(syscall(SYS_ioctl, fd, uint64_t{protocol::kCallRequest}, operand,
                                    protocol::Selector{.op = op}.Pack(), 0L, 0L));
}

bool Put(const UniqueFd& file, const char* data, size_t size) {
  return syscall(SYS_write, file.get(), data, size) == static_cast<long>(size);
}

// Reads it once, as it may be a pipe. Returns its fingerprint, or 0 if it cannot.
uint64_t CopyPolicy(const char* path, const UniqueFd& copy) {
  const UniqueFd file(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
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
    error.Add("cannot make a socket for the broker: %s; raise `ulimit -n`", ErrnoText());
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
    error.Add("cannot start the broker %s: %s%s", program, ErrnoText(),
              *remedy != '\0'
                  ? remedy
                  : "; keep rdmashim and librdmashim.so as they were built or installed");
    return false;
  }
  return true;
}

}  // namespace

bool EnterNewSandbox(const char* program, std::span<const char* const> arguments,
                     const char* log_level, Text& error) {
  UniqueFd channel;
  if (!StartBroker(program, arguments, log_level, channel, error)) return false;

  Text silent;
  silent.Add(
      "the broker %s died, or is of another version; check the limits on memory, threads and fds "
      "(`ulimit -v`, `-u` and `ulimit -n`), or reinstall rdmashim",
      program);
  Joiner joiner(channel.get(), silent.c_str(), error);
  Offer offer;
  return joiner.ReceiveOffer(offer) && joiner.Accept(offer) && joiner.Begin();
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

}  // namespace rdmashim::control
