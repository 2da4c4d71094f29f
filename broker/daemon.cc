#include "broker/daemon.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/credentials.h"
#include "base/daemonize.h"
#include "base/exit_status.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "base/log.h"
#include "base/threads.h"
#include "broker/admin/control.h"
#include "broker/dispatch/dispatch.h"
#include "broker/state/sandbox.h"
#include "grant/other_nodes.h"
#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

// Whoever reads the first process's stderr to its end must not have to wait for the broker.
void ReleaseStderrWith(pid_t process, EventLoop& loop, UniqueFd& pidfd) {
  pidfd = UniqueFd(syscall(SYS_pidfd_open, process, 0));
  const auto release = [] { PointAtNull(STDERR_FILENO); };
  if (loop.Once(pidfd.get(), EPOLLIN, release) == 0) release();
}

[[noreturn]] void GiveUp(int channel, const absl::Status& status) {
  Log(LogLevel::kError, std::string(status.message()));
  protocol::Confinement none{};
  none.version = protocol::kVersion;
  SendWithFd(channel, &none, sizeof none, -1);
  _exit(kFailureStatus);
}

// The run may have used other drivers' nodes unseen, and the rules that were learnt would shut
// them.
std::string LearntPolicy(audit::Auditor& auditor) {
  for (const grant::OtherNode& other : grant::OtherNodes()) {
    if (!other.IsOnlyForDisplay()) auditor.Learn(std::array{policy::Need{.key = other.key}});
  }
  return auditor.Learnt();
}

[[noreturn]] void End(Sandbox& sandbox, const UniqueFd& learnt) {
  sandbox.Finish();
  _exit(!learnt || WriteAll(learnt.get(), LearntPolicy(*sandbox.first()->auditor))
            ? 0
            : kFailureStatus);
}

// Returns the listener.
UniqueFd Handshake(int channel, const Config& config) {
  const int abi = config.landlock ? confine::LandlockAbi() : 0;
  const absl::StatusOr<protocol::Confinement> confinement =
      confine::MakeConfinement(config.guarded, FilterFor(config, abi), abi != 0);
  if (!confinement.ok()) {
    config.spare_folders.Remove();
    GiveUp(channel, confinement.status());
  }
  const int ruleset = config.landlock ? config.landlock->fd() : -1;
  char byte = 0;
  UniqueFd listener;
  if (!SendWithFd(channel, &*confinement, sizeof *confinement, ruleset) ||
      !ReceiveWithFd(channel, &byte, 1, listener) || !listener) {
    config.spare_folders.Remove();
    _exit(kFailureStatus);  // the process has printed the reason
  }
  return listener;
}

}  // namespace

void RunDaemon(UniqueFd channel, Options options) {
  RaiseLimits();
  AvoidStarving();
  BlockAllSignals();
  channel = TakeOverStandardFds(std::move(channel));
  // Before detaching: these paths may be relative, or name one of the program's fds.
  absl::StatusOr<policy::PolicyFiles> policy =
      policy::LoadPolicy({.job = options.policy, .learning = !options.learn.empty()});
  if (!policy.ok()) GiveUp(channel.get(), policy.status());
  absl::StatusOr<std::optional<audit::Destination>> log =
      audit::OpenAuditLog(policy->layers.settings());
  if (!log.ok()) GiveUp(channel.get(), log.status());
  const UniqueFd learnt(
      options.learn.empty() ? -1 : open(options.learn.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  Detach(Leave::kProcessGroup,
         {channel.get(), learnt.get(), *log ? (*log)->fd() : -1, *log ? (*log)->folder_fd() : -1});
  ForkUnderResumingParent(confine::SpareFolders::RemoveStale);
  // CAP_SYS_PTRACE stays only to read the maps of a program that has changed its user.
  const uint64_t dropped = kForbiddenCapabilities & ~CapabilityBit(CAP_SYS_PTRACE);
  if (const absl::Status status = Harden(dropped); !status.ok()) GiveUp(channel.get(), status);
  const pid_t program = PeerOf(channel.get()).pid;
  options.is_one_rank = audit::IsOneOfSeveralRanks(program);
  absl::StatusOr<Config> config = Configure(*std::move(policy), options);
  if (!config.ok()) GiveUp(channel.get(), config.status());
  for (const std::string& warning : config->warnings) Log(LogLevel::kWarn, warning);
  Log(LogLevel::kInfo,
      absl::StrCat("broker ", getpid(), " serves ",
                   options.policy.empty() ? "the default policy" : options.policy));

  const auto listener = std::make_shared<const Listener>(Handshake(channel.get(), *config));

  Sandbox sandbox(audit::NewSandboxId(), *std::move(config), *std::move(log));

  UniqueFd first_process;
  ReleaseStderrWith(program, sandbox.common().loop, first_process);
  sandbox.NoteProcess(program);
  ServeControl(sandbox, control::ListenAs(sandbox.id()));
  if (!Serve(sandbox.first(), listener, [&] { End(sandbox, learnt); }) ||
      !SendWithFd(channel.get(), "", 1, -1)) {
    sandbox.Finish();
    _exit(kFailureStatus);
  }
  channel = UniqueFd();
  while (true) sandbox.common().loop.Step();
}

}  // namespace rdmashim::broker
