#include "broker/daemon.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "broker/dispatch.h"
#include "broker/log.h"
#include "broker/status.h"
#include "broker/threads.h"
#include "protocol/call.h"
#include "sandbox/capabilities.h"
#include "sandbox/fd_passing.h"

namespace rdmashim::broker {
namespace {

using protocol::LogLevel;

void PointAtNull(int fd) {
  UniqueFd null(open("/dev/null", O_RDWR));
  if (null.get() == fd) {
    null.release();
  } else {
    dup2(null.get(), fd);
  }
}

// A program may have been started with stdin, stdout or stderr closed. The broker's own files must
// not land there.
UniqueFd TakeOverStandardFds(UniqueFd channel) {
  if (channel.get() <= STDERR_FILENO) {
    channel = UniqueFd(fcntl(channel.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  }
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) PointAtNull(fd);
  }
  return channel;
}

// Lets go of all that came from the program, so that its pipes end when it does, its folder can be
// unmounted, and its terminal's signals stay its own.
void Detach(int channel) {
  std::vector<int> inherited;
  std::error_code error;
  for (std::filesystem::directory_iterator it("/proc/self/fd", error), end; it != end;
       it.increment(error)) {
    if (int fd = 0; absl::SimpleAtoi(it->path().filename().native(), &fd)) inherited.push_back(fd);
  }
  for (const int fd : inherited) {
    if (fd > STDERR_FILENO && fd != channel) close(fd);
  }
  PointAtNull(STDIN_FILENO);
  PointAtNull(STDOUT_FILENO);
  setsid();
  std::ignore = chdir("/");
}

// Before any thread starts: threads must share the very credentials that open the nodes.
absl::Status Harden() {
  // CAP_SYS_PTRACE stays, to read the maps of a program that has changed its user. No command uses
  // it.
  const uint64_t dropped =
      sandbox::kForbiddenCapabilities & ~sandbox::CapabilityBit(CAP_SYS_PTRACE);
  if (!sandbox::DropCapabilities(dropped) || prctl(PR_SET_DUMPABLE, 0) != 0) {
    return absl::ErrnoToStatus(errno, "the broker cannot give up privileges");
  }
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  return absl::OkStatus();
}

pid_t PeerOf(int channel) {
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(channel, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

// Whoever reads the first process's stderr to its end must not have to wait for the broker.
void ReleaseStderrWith(pid_t process, EventLoop& loop, UniqueFd& pidfd) {
  pidfd = UniqueFd(syscall(SYS_pidfd_open, process, 0));
  const auto release = [] { PointAtNull(STDERR_FILENO); };
  if (loop.Once(pidfd.get(), EPOLLIN, release) == 0) release();
}

[[noreturn]] void GiveUp(int channel, const absl::Status& status) {
  Log(LogLevel::kError, std::string(status.message()));
  protocol::Offer none{};
  none.version = protocol::kVersion;
  sandbox::SendWithFd(channel, &none, sizeof none, -1);
  _exit(protocol::kFailureStatus);
}

std::optional<AuditLog> OpenAuditLog(int channel, const policy::Policy& policy) {
  if (policy.audit_file.empty()) return std::nullopt;
  absl::StatusOr<AuditLog> log = AuditLog::Open(policy.audit_file);
  if (!log.ok()) GiveUp(channel, log.status());
  return *std::move(log);
}

// Exiting frees all else.
[[noreturn]] void End(Sandbox& sandbox, const Options& options) {
  sandbox.auditor.Flush();
  if (!sandbox.config.learning) _exit(0);
  std::ofstream file(options.learn, std::ios::app);
  _exit((file << sandbox.auditor.Learnt()).flush() ? 0 : protocol::kFailureStatus);
}

// Returns the listener.
UniqueFd Handshake(int channel, Config& config) {
  const int abi = config.fence ? sandbox::LandlockAbi() : 0;
  const absl::StatusOr<protocol::Offer> offer =
      MakeOffer(config.guarded, FilterFor(config, abi), abi != 0);
  if (!offer.ok()) GiveUp(channel, offer.status());
  const UniqueFd ruleset = config.fence ? config.fence->TakeRuleset() : UniqueFd();
  char byte = 0;
  UniqueFd listener;
  if (!sandbox::SendWithFd(channel, &*offer, sizeof *offer, ruleset.get()) ||
      !sandbox::ReceiveWithFd(channel, &byte, 1, listener) || !listener) {
    _exit(protocol::kFailureStatus);  // the other side has said why
  }
  return listener;
}

}  // namespace

void RunDaemon(UniqueFd channel, const Options& options) {
  Interrupter::SetUpSignals();
  channel = TakeOverStandardFds(std::move(channel));
  // Before detaching: the policy's path may be relative, or name one of the program's fds.
  absl::StatusOr<PolicyFile> policy = LoadPolicy(options.policy);
  if (!policy.ok()) GiveUp(channel.get(), policy.status());
  Detach(channel.get());
  if (const absl::Status status = Harden(); !status.ok()) GiveUp(channel.get(), status);
  absl::StatusOr<Config> config = Configure(*std::move(policy), options);
  if (!config.ok()) GiveUp(channel.get(), config.status());
  for (const std::string& warning : config->warnings) Log(LogLevel::kWarn, warning);
  Log(LogLevel::kInfo,
      absl::StrCat("broker ", getpid(), " serves ",
                   options.policy.empty() ? "the default policy" : options.policy));

  std::optional<AuditLog> log = OpenAuditLog(channel.get(), config->policy);
  UniqueFd listener = Handshake(channel.get(), *config);
  Sandbox sandbox(*std::move(config), std::move(log), std::move(listener));
  Workers workers(sandbox.listener, [&sandbox](const seccomp_notif& notification) {
    Dispatch(sandbox, notification);
  });
  UniqueFd first_process;
  ReleaseStderrWith(PeerOf(channel.get()), sandbox.loop, first_process);
  ServeStatus(sandbox, PeerOf(channel.get()));

  // The listener hangs up when the last process under its filter has gone.
  const char ready = 0;
  if (sandbox.loop.Once(sandbox.listener.fd(), 0, [&] { End(sandbox, options); }) == 0 ||
      !workers.StartOne() || !sandbox::SendWithFd(channel.get(), &ready, 1, -1)) {
    _exit(protocol::kFailureStatus);
  }
  channel = UniqueFd();
  while (true) sandbox.loop.Step();
}

}  // namespace rdmashim::broker
