#include "slurm/daemon.h"

#include <sys/socket.h>

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "audit/log.h"
#include "base/cgroups.h"
#include "base/daemonize.h"
#include "base/exit_status.h"
#include "base/fd_passing.h"
#include "base/threads.h"
#include "base/unix_socket.h"
#include "broker/admin/control.h"
#include "broker/dispatch/dispatch.h"
#include "broker/state/configure.h"
#include "broker/state/sandbox.h"
#include "confine/device_cgroup.h"
#include "control/state_folders.h"
#include "grant/other_nodes.h"
#include "host/installation.h"
#include "slurm/messages.h"

namespace rdmashim::slurm {
namespace {

Error ErrorOf(const absl::Status& status) {
  Error error{};
  status.message().copy(error.data(), error.size() - 1);
  return error;
}

absl::StatusOr<std::optional<audit::Destination>> OpenJobLog(const policy::Layers& layers) {
  const std::string file = layers.settings().audit_file();
  if (!audit::Destination::IsInherited(file)) return audit::OpenAuditLog(layers.settings());
  return absl::FailedPreconditionError(absl::StrCat(
      "audit.file cannot be ", file,
      " under Slurm, where a job's broker outlives each stream; log to a file or to syslog"));
}

absl::StatusOr<broker::Config> ConfigureWith(policy::PolicyFiles files,
                                             std::vector<host::HostNode> nodes) {
  return broker::Configure(std::move(files),
                           {.narrowing = {.nodes = std::move(nodes)}, .shared = true});
}

confine::DirectDrivers DirectDriversOf(const grant::Grant& grant) {
  confine::DirectDrivers drivers = 0;
  const auto add = [&](policy::Key key, confine::DirectDrivers driver) {
    if (!grant.layers.Refuses({.key = key})) drivers |= driver;
  };
  for (size_t i = 0; i < grant::kOtherKeys.size(); ++i) add(grant::kOtherKeys[i], 1U << i);
  if (grant.gpus.reachable()) {
    add(policy::Key::kStorage, confine::kStorageDriver);
    add(policy::Key::kGdrcopy, confine::kGdrcopyDriver);
  }
  return drivers;
}

// What a task's filter must trap depends on it. None if there is no GPU.
std::optional<std::string> GpuDriverVersion() {
  return host::ListGpus().empty() ? std::nullopt : std::optional(host::NvidiaDriverVersion());
}

// Thread-safe. Each task has a listener of its own, and those with the same policy and devices are
// one member of the sandbox.
class Tasks {
 public:
  Tasks(const Job& job, std::string shim, broker::Sandbox& sandbox)
      : job_(job), shim_(std::move(shim)), sandbox_(sandbox) {}

  void Converse(const UniqueFd& client) {
    Request request;
    UniqueFd listener;
    if (!ReceiveWithFd(client.get(), &request, sizeof request, listener) ||
        request.version != kMessageVersion)
      return;
    if (request.kind == Request::Kind::kStop) {
      sandbox_.Finish();
      control::MarkEnded(job_.folder);
      _exit(0);
    }
    request.policy.back() = '\0';
    const absl::StatusOr<Step*> step = StepWith(request.policy.data());
    Answer answer = {.error = ErrorOf(step.status())};
    shim_.copy(answer.shim.data(), answer.shim.size() - 1);
    if (step.ok()) answer.confinement = (*step)->confinement;
    char byte = 0;
    if (SendWithFd(client.get(), &answer, sizeof answer, -1) && step.ok() &&
        ReceiveWithFd(client.get(), &byte, 1, listener) && listener) {
      Serve(**step, client, std::make_shared<const broker::Listener>(std::move(listener)));
    }
  }

 private:
  // The steps that have one --rdma-policy, and began under one generation of the job's
  // and with the same drivers loaded.
  struct Step {
    policy::PolicyFiles policy;
    protocol::Confinement confinement;
    confine::DirectDrivers direct_drivers;
    std::optional<std::string> gpu_driver;
    std::map<std::vector<dev_t>, std::shared_ptr<broker::Member>> members{};
  };

  using StepKey =
      std::tuple<uint64_t, std::string, host::DeviceNumbers, std::optional<std::string>>;

  absl::StatusOr<Step*> StepWith(const std::string& name) {
    const std::lock_guard lock(mutex_);
    const policy::PolicyFiles now = sandbox_.policy();
    const std::optional<std::string> gpu_driver = GpuDriverVersion();
    const StepKey key(now.generation, name, host::DeviceNumbers::Read(), gpu_driver);
    if (const auto known = steps_.find(key); known != steps_.end()) return &known->second;
    const absl::StatusOr<policy::PolicyFiles> policy = policy::WithNamedPolicy(now, name);
    const absl::StatusOr<protocol::Confinement> confinement =
        policy.ok() ? broker::ConfinementFor(policy->layers) : policy.status();
    if (!confinement.ok()) return confinement.status();
    const grant::Grant grant(policy->layers, {}, host::ListGpus());
    return &steps_.try_emplace(key, *policy, *confinement, DirectDriversOf(grant), gpu_driver)
                .first->second;
  }

  // Slurm's own device programs say what it allocated, and they judge root like any user.
  absl::StatusOr<std::shared_ptr<broker::Member>> MemberFor(Step& step, pid_t task) {
    const std::string cgroup = CgroupOf(task, "devices");
    if (!absl::StrContains(cgroup, "/step_")) {
      return absl::FailedPreconditionError(
          "the task is in no step's cgroup; Slurm needs ProctrackType=proctrack/cgroup");
    }
    if (absl::Status status = job_.cgroups.Admit(cgroup, step.direct_drivers); !status.ok())
      return status;
    const absl::StatusOr<confine::AllowedNodes> allowed =
        confine::ProbeDeviceCgroup(task, step.confinement.Guarded());
    if (!allowed.ok()) return allowed.status();
    if (!allowed->to_others.empty()) {
      return absl::FailedPreconditionError(
          absl::StrCat("the node's guard does not keep the task from ", allowed->to_others[0].path,
                       "; have `rdmashim guard` run on this node"));
    }
    std::vector<dev_t> numbers;
    std::ranges::transform(allowed->to_root, std::back_inserter(numbers), &host::HostNode::number);
    const std::lock_guard lock(mutex_);
    if (const auto known = step.members.find(numbers); known != step.members.end())
      return known->second;
    absl::StatusOr<broker::Config> config = ConfigureWith(step.policy, allowed->to_root);
    if (config.ok() && GpuDriverVersion() != step.gpu_driver) {
      return absl::AbortedError("NVIDIA's driver changed while the task began; start it again");
    }
    absl::StatusOr<std::optional<audit::Destination>> log =
        config.ok() ? OpenJobLog(config->layers()) : config.status();
    if (!log.ok()) return log.status();
    absl::StatusOr<std::shared_ptr<broker::Member>> member =
        sandbox_.Add(*std::move(config), *std::move(log), job_.owner);
    if (member.ok()) step.members[numbers] = *member;
    return member;
  }

  void Serve(Step& step, const UniqueFd& client,
             const std::shared_ptr<const broker::Listener>& listener) {
    char byte = 0;
    UniqueFd none;
    // Once it has dropped root, the user's other processes may trace it. So nothing is let through.
    if (!listener->AnswerAllUntil(client.get(), -EACCES)) return;
    if (!ReceiveWithFd(client.get(), &byte, 1, none)) return;
    const pid_t task = PeerOf(client.get()).pid;
    const absl::StatusOr<std::shared_ptr<broker::Member>> member = MemberFor(step, task);
    absl::Status status = member.status();
    if (status.ok() && !broker::Serve(*member, listener, [] {})) {
      status = absl::ResourceExhaustedError("the job's broker has no thread; start fewer tasks");
    }
    const std::string cgroup = CgroupOf(task, "pids");
    if (status.ok()) sandbox_.NoteProcess(task, cgroup.substr(0, cgroup.rfind("/step_")));
    const Error error = ErrorOf(status);
    SendWithFd(client.get(), &error, sizeof error, -1);
  }

  const Job& job_;
  const std::string shim_;
  broker::Sandbox& sandbox_;
  std::mutex mutex_;
  std::map<StepKey, Step> steps_;
};

// Returns only if it cannot serve. It closes `starter` once it does.
absl::Status RunJobDaemon(const Job& job, UniqueFd& starter) {
  const absl::StatusOr<host::Installation> files = host::FindInstallation();
  if (!files.ok()) return files.status();
  // Out of slurmd's cgroup, which a restart may empty, and of the job's, where no node opens.
  if (absl::Status status = MoveToCgroup(getpid(), job.cgroup); !status.ok()) return status;
  ForkUnderResumingParent();
  // CAP_SETUID is for trying a task's cgroup as a user, and CAP_BPF for admitting it.
  if (absl::Status status = Harden(~(broker::kOwnCapabilities | broker::kCommandCapabilities |
                                     CapabilityBit(CAP_SETUID) | CapabilityBit(CAP_BPF)));
      !status.ok())
    return status;
  absl::StatusOr<broker::Config> config = ConfigureWith(job.policy, {});
  absl::Status status = config.ok() ? OpenJobLog(config->layers()).status() : config.status();
  const std::string id = audit::NewSandboxId();
  if (status.ok()) status = control::MarkServing(job.folder, id, job.owner);
  if (!status.ok()) return status;
  const UniqueFd server =
      UnixSocket(SOCK_SEQPACKET, job.folder + kJobSocket, SocketEnd::kListening);
  if (!server) return absl::ErrnoToStatus(errno, "cannot listen in " + job.folder);

  broker::Sandbox sandbox(id, *std::move(config), std::nullopt, job.owner);
  broker::ServeControl(sandbox, control::ListenAs(id), job.user);
  Tasks tasks(job, files->library, sandbox);
  const auto accept_all = [&] {
    while (true) {
      const auto client = std::make_shared<UniqueFd>(AcceptRoot(server));
      if (!*client || !StartDetached([&tasks, client] { tasks.Converse(*client); })) usleep(10'000);
    }
  };
  if (!StartDetached(accept_all)) _exit(kFailureStatus);
  const Error none{};
  SendWithFd(starter.get(), &none, sizeof none, -1);
  starter = UniqueFd();
  while (true) sandbox.common().loop.Step();
}

}  // namespace

absl::Status StartJobDaemon(const Job& job, UniqueFd lock) {
  std::array<int, 2> pair{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot start the broker");
  }
  const UniqueFd ours(pair[0]);
  UniqueFd theirs(pair[1]);
  if (fork() == 0) {
    RaiseLimits();
    AvoidStarving();
    BlockAllSignals();
    Detach(Leave::kSession, {theirs.get(), lock.get(), job.cgroups.fd()});
    PointAtNull(STDERR_FILENO);
    const Error error = ErrorOf(RunJobDaemon(job, theirs));
    control::MarkEnded(job.folder);
    SendWithFd(theirs.get(), &error, sizeof error, -1);
    _exit(kFailureStatus);
  }
  theirs = UniqueFd();
  Error error{};
  if (!ReceiveWithFd(ours.get(), &error, sizeof error, theirs))
    return absl::InternalError("the job's broker died as it started");
  return error[0] == '\0' ? absl::OkStatus() : absl::FailedPreconditionError(error.data());
}

}  // namespace rdmashim::slurm
