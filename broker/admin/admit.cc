#include "broker/admin/admit.h"

#include <poll.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "audit/unobserved.h"
#include "base/cgroups.h"
#include "base/fd_passing.h"
#include "base/status_macros.h"
#include "base/threads.h"
#include "base/unix_socket.h"
#include "broker/dispatch/dispatch.h"
#include "broker/state/configure.h"
#include "confine/device_cgroup.h"
#include "control/state_folders.h"
#include "grant/other_nodes.h"
#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

using control::Kind;

// A client that has gone has said why itself.
absl::Status Await(const UniqueFd& link, Kind kind, control::Frame& frame, UniqueFd* fd = nullptr) {
  const bool came = control::Receive(link.get(), frame, fd) && frame.kind == kind;
  return came ? absl::OkStatus() : absl::CancelledError("");
}

control::Plan PlanFor(const Config& config, const std::string& shim) {
  control::Plan plan = {config.guarded,
                        *config.grant.nodes,
                        config.hidden_functions,
                        absl::StrCat("/proc/", getpid(), "/exe"),
                        shim,
                        config.layers().settings().audit_file(),
                        config.warnings,
                        config.scope.observed};
  std::erase_if(plan.shown,
                [&](const host::HostNode& node) { return config.LookUpNode(node.number) != 0; });
  for (const grant::GrantedDevice& device : config.grant.rdma.initial()) {
    if (device.hidden) plan.hidden_folders.push_back(Canonical(device.folder));
  }
  std::erase(plan.hidden_folders, "");
  return plan;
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

// What a task's filter must trap depends on the version. None if there is no GPU.
std::optional<std::string> GpuDriverVersion() {
  return host::ListGpus().empty() ? std::nullopt : std::optional(host::NvidiaDriverVersion());
}

// `hung_up` runs off the event loop's thread, after the member's log has been flushed.
absl::Status StartServing(const Applicant& applicant, const std::shared_ptr<Member>& member,
                          const std::function<void()>& hung_up) {
  control::Texts objections = member->start->objections;
  if (applicant.container)
    std::ranges::copy(applicant.container->objections, std::back_inserter(objections));
  for (const std::string& reason : objections)
    audit::RecordObjection(*member->auditor, applicant.process, reason);
  const auto end = [member, hung_up] {
    if (member->listeners == 0) member->Finish();
    hung_up();
  };
  const auto end_elsewhere = [end] {
    if (!StartDetached(end)) end();
  };
  if (Serve(member, applicant.listener, end_elsewhere)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "the broker has no thread; raise the limit on processes (`ulimit -u`, or the pod's)");
}

}  // namespace

absl::StatusOr<control::Offer> OfferFor(const Config& config, const std::string& shim) {
  control::Offer offer{};
  offer.shim_protocol = protocol::kVersion;
  offer.voluntary = !config.scope.deployment.imposed;
  ASSIGN_OR_RETURN(offer.confinement, ConfinementFor(config));
  shim.copy(offer.shim.data(), offer.shim.size() - 1);
  return offer;
}

absl::StatusOr<std::optional<audit::Destination>> OpenLogOf(const policy::Layers& layers,
                                                            const Deployment& deployment) {
  const std::string file = layers.settings().audit_file();
  absl::StatusOr<std::optional<audit::Destination>> log =
      !deployment.imposed || !audit::Destination::IsInherited(file)
          ? audit::OpenAuditLog(layers.settings())
          : absl::FailedPreconditionError(
                absl::StrCat("audit.file cannot be ", file,
                             " under Slurm, where a job's broker outlives each stream; log to a "
                             "file or to syslog"));
  if (log.ok() || !layers.observes()) return log;
  audit::ReportUnobserved("a sandbox", log.status());
  return std::nullopt;
}

absl::StatusOr<Config> Applicant::AwaitContainer(const control::Registration& registration,
                                                 const std::string& shim,
                                                 const Deployment& deployment,
                                                 const policy::PolicyFiles& policy) {
  ASSIGN_OR_RETURN(folder_lock, control::LockFolder(container->folder));
  ASSIGN_OR_RETURN(policy::PolicyFiles own, policy::WithNamedPolicies(policy, container->policies));
  ASSIGN_OR_RETURN(Config config,
                   Configure(std::move(own), {deployment, {.nodes = container->nodes}}));
  if (!config.scope.observed && !container->objections.empty())
    return absl::FailedPreconditionError(container->objections[0]);
  ASSIGN_OR_RETURN(const control::Offer offer, OfferFor(config, shim));
  control::SendMessage(link.get(), PlanFor(config, shim));

  // The runtime writes the bundle by the plan, and then asks for the filter.
  control::Frame frame;
  UniqueFd stream;
  RETURN_IF_ERROR(Await(link, Kind::kJoin, frame, &stream));
  if (stream) {
    ASSIGN_OR_RETURN(log, audit::Destination::Open(absl::StrCat("/dev/fd/", stream.get())));
  } else {
    ASSIGN_OR_RETURN(log, OpenLogOf(config.layers(), deployment));
  }
  RETURN_IF_ERROR(registration.LinkFrom(container->folder));
  RETURN_IF_ERROR(AwaitBegin(offer));
  return config;
}

absl::Status Applicant::AwaitBegin(const control::Offer& offer, int ruleset) {
  guarded.assign(offer.confinement.Guarded().begin(), offer.confinement.Guarded().end());
  observed = offer.confinement.observes;
  UniqueFd hook;
  if (container) {
    const std::string path = container->folder + control::kHookSocketName;
    hook = UnixSocket(SOCK_SEQPACKET, path, SocketEnd::kListening);
    if (!hook) return absl::ErrnoToStatus(errno, "cannot listen at " + path);
  }
  control::Send(link.get(), Kind::kOffer, control::BodyOf(offer), ruleset);
  control::Frame frame;
  UniqueFd fd;
  RETURN_IF_ERROR(Await(link, Kind::kListener, frame, &fd));
  listener = std::make_shared<const Listener>(std::move(fd));

  // Until a container's hook calls, only the runtime and the host's hooks run, and they may do as
  // they would. A task has dropped root by then and can be traced, so it is refused everything.
  if (!listener->AnswerAllUntil(hook ? hook.get() : link.get(), hook ? 0 : -EACCES, observed))
    return absl::CancelledError("");
  // The runtime has become runc by now, so the hook (oci/main.cc) sends kBegin and gets the answer.
  if (hook) link = UniqueFd(accept4(hook.get(), nullptr, nullptr, SOCK_CLOEXEC));
  RETURN_IF_ERROR(Await(link, Kind::kBegin, frame));
  process = PeerOf(link.get()).pid;
  if (hook) frame.Unpack(process);
  return absl::OkStatus();
}

absl::Status Applicant::CheckDeviceCgroup() const {
  if (observed) return absl::OkStatus();
  const absl::StatusOr<confine::AllowedNodes> allowed =
      confine::ProbeDeviceCgroup(process, guarded);
  if (allowed.ok() && allowed->to_root.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the container's device cgroup does not keep it from the nodes (",
                   allowed.ok() ? allowed->to_root[0].path + " opens" : allowed.status().message(),
                   "); turn cgroups on, and have no hook or inner runtime add devices"));
}

Member::Origin Applicant::Origin() const {
  return container ? Member::Origin{container->folder, CgroupOf(process, "pids")}
                   : Member::Origin();
}

void Applicant::Answer(const absl::Status& status) {
  if (status.ok()) control::Send(link.get(), Kind::kDone);
  if (!status.ok()) control::SendError(link.get(), status);
  link = {};
  // slurmstepd only looks at the offer, and then leaves.
  if (!status.ok() && !absl::IsCancelled(status) && observed)
    audit::ReportUnobserved("a process", status);
  if (status.ok() || !container || observed) return;
  // The runtime still needs its bundle to take the container down.
  pollfd hung_up = {listener ? listener->fd() : -1, 0, 0};
  if (listener) poll(&hung_up, 1, 30'000);
  control::RemoveFolder(container->folder);
}

absl::Status Admission::Serve(Applicant& applicant, const std::shared_ptr<Member>& member) {
  // A pause container's folder lasts as long as the broker, as later ones find the broker by it.
  const bool own_folder = member != sandbox_.base() || site_.pod_has_folder;
  const auto lock =
      std::make_shared<UniqueFd>(own_folder ? std::move(applicant.folder_lock) : UniqueFd());
  ++holders_;
  const auto end = [this, lock, container = own_folder ? applicant.container : std::nullopt] {
    if (container && !container->keeps_folder) control::RemoveFolder(container->folder);
    *lock = {};
    Release();
  };
  absl::Status status = StartServing(applicant, member, end);
  if (!status.ok()) --holders_;
  sandbox_.NoteProcess(applicant.process);
  return status;
}

void Admission::HoldWhileExists(const std::string& path) {
  ++holders_;
  const auto watch = [this, path] {
    // The kubelet kills what is left in a pod's cgroup soon after the pod has stopped.
    while (Exists(path)) usleep(holders_ == 1 ? 100'000 : 1'000'000);
    Release();
  };
  if (!StartDetached(watch)) --holders_;
}

void Admission::Release() {
  if (--holders_ == 0) site_.end();
}

void Admission::AddContainer(UniqueFd link, control::Container container) {
  ++holders_;
  Applicant applicant = {std::move(link), std::move(container)};
  applicant.Answer(AdmitContainer(applicant));
  Release();
}

// A pod's layers change only by `rdmashim apply`, so only the container's own files are read now.
absl::Status Admission::AdmitContainer(Applicant& applicant) {
  ASSIGN_OR_RETURN(Config config, applicant.AwaitContainer(site_.registration, site_.shim, kPod,
                                                           sandbox_.policy()));
  RETURN_IF_ERROR(applicant.CheckDeviceCgroup());
  Json owner = site_.owner;
  owner["container"] = applicant.container->name;
  ASSIGN_OR_RETURN(
      const std::shared_ptr<Member> member,
      sandbox_.Add(std::move(config), std::move(applicant.log), owner, applicant.Origin()));
  if (!applicant.observed) sandbox_.resources().peers.AnnounceStart();
  return Serve(applicant, member);
}

// Each `exec` brings a listener of its own.
void Admission::AddExec(UniqueFd link, const std::string& folder) {
  Applicant applicant = {std::move(link)};
  const auto admit = [&]() -> absl::Status {
    const std::shared_ptr<Member> member = sandbox_.Find(folder);
    if (!member || !sandbox_.deployment().of_containers)
      return absl::NotFoundError("the container has ended; start it again");
    ASSIGN_OR_RETURN(const control::Offer offer, OfferFor(*member->start, site_.shim));
    RETURN_IF_ERROR(applicant.AwaitBegin(offer));
    const std::string file = control::ExecFile(folder, applicant.process);
    return StartServing(applicant, member, [file] { unlink(file.c_str()); });
  };
  applicant.Answer(admit());
}

void Admission::AddTask(UniqueFd link, const std::string& policy_name) {
  Applicant applicant = {std::move(link)};
  applicant.Answer(AdmitTask(applicant, policy_name));
}

absl::Status Admission::AdmitTask(Applicant& applicant, const std::string& policy_name) {
  if (site_.job_cgroups == nullptr) return absl::InvalidArgumentError("it is no Slurm job");
  ASSIGN_OR_RETURN(const std::shared_ptr<const TaskFilter> filter, FilterFor(policy_name));
  // Now, while the task is root's. Later it may be in a container whose mounts its user has made.
  const std::vector<host::HostNode> nodes = host::AllNodesFor(PeerOf(applicant.link.get()).pid);
  RETURN_IF_ERROR(applicant.AwaitBegin(filter->offer));
  ASSIGN_OR_RETURN(const std::shared_ptr<Member> member,
                   MemberFor(*filter, applicant.process, nodes));
  site_.registration.SetCgroup(member->origin.cgroup);
  sandbox_.NoteProcess(applicant.process);
  return StartServing(applicant, member, [] {});
}

absl::StatusOr<std::shared_ptr<const Admission::TaskFilter>> Admission::FilterFor(
    const std::string& policy_name) {
  ASSIGN_OR_RETURN(policy::PolicyFiles policy,
                   policy::WithNamedPolicies(sandbox_.policy(), {policy_name}));
  const std::optional<std::string> gpu_driver = GpuDriverVersion();
  const FilterKey key(policy.generation, policy_name, policy.layers.all().back().hash,
                      host::DeviceNumbers::Read(), gpu_driver);
  const MutexLock lock(mutex_);
  if (const auto known = filters_.find(key); known != filters_.end()) return known->second;
  ASSIGN_OR_RETURN(const Config config, Survey(policy, {kSlurmJob}));
  ASSIGN_OR_RETURN(const control::Offer offer, OfferFor(config, site_.shim));
  constexpr size_t kMostKept = 8;
  if (filters_.size() == kMostKept) filters_.clear();
  return filters_[key] = std::make_shared<const TaskFilter>(TaskFilter{
             ++last_serial_, std::move(policy), offer, DirectDriversOf(config.grant), gpu_driver});
}

absl::StatusOr<std::shared_ptr<Member>> Admission::MemberFor(
    const TaskFilter& filter, pid_t task, const std::vector<host::HostNode>& nodes) {
  const std::string cgroup = CgroupOf(task, "devices");
  const size_t step = cgroup.find("/step_");
  const bool observed = filter.offer.confinement.observes;
  if (observed) {
    site_.job_cgroups->ExemptTask(cgroup);
  } else if (step == std::string::npos) {
    return absl::FailedPreconditionError(
        "the task is in no step's cgroup; Slurm needs ProctrackType=proctrack/cgroup");
  } else {
    RETURN_IF_ERROR(site_.job_cgroups->Admit(cgroup, filter.direct_drivers));
  }
  // Slurm's own device programs say what it allocated, and they judge root like any user.
  absl::StatusOr<confine::AllowedNodes> probed =
      confine::ProbeDeviceCgroup(task, filter.offer.confinement.Guarded(), nodes);
  if (observed && !probed.ok()) probed = confine::AllowedNodes{nodes, nodes};
  ASSIGN_OR_RETURN(const confine::AllowedNodes allowed, std::move(probed));
  if (!observed && !allowed.to_others.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the node's guard does not keep the task from ", allowed.to_others[0].path,
                     "; have `rdmashim guard` run on this node"));
  }
  Member::Origin origin = {absl::StrCat(filter.serial),
                           step == std::string::npos ? "" : cgroup.substr(0, step)};
  for (const host::HostNode& node : allowed.to_root) absl::StrAppend(&origin.key, " ", node.number);

  const MutexLock lock(mutex_);
  if (std::shared_ptr<Member> known = sandbox_.Find(origin.key)) return known;
  ASSIGN_OR_RETURN(Config config,
                   Configure(filter.policy, {kSlurmJob, {.nodes = allowed.to_root}}));
  if (GpuDriverVersion() != filter.gpu_driver)
    return absl::AbortedError("NVIDIA's driver changed while the task began; start it again");
  ASSIGN_OR_RETURN(std::optional<audit::Destination> log, OpenLogOf(config.layers(), kSlurmJob));
  return sandbox_.Add(std::move(config), std::move(log), site_.owner, std::move(origin));
}

absl::Status Admission::Stop(const UniqueFd& link) const {
  if (site_.job_cgroups == nullptr) return absl::InvalidArgumentError("it is no Slurm job");
  control::Send(link.get(), Kind::kDone);
  site_.end();
  return absl::OkStatus();
}

}  // namespace rdmashim::broker
