#include "oci/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "audit/log.h"
#include "base/cgroups.h"
#include "base/daemonize.h"
#include "base/exit_status.h"
#include "base/json_message.h"
#include "base/log.h"
#include "base/poll_now.h"
#include "base/threads.h"
#include "broker/admin/control.h"
#include "broker/dispatch/dispatch.h"
#include "broker/state/sandbox.h"
#include "control/state_folders.h"
#include "control/status_report.h"
#include "oci/state.h"

namespace rdmashim::oci {
namespace {

using Kind = ContainerRequest::Kind;

// rdma_cm works in the caller's network namespace, and /sys shows that of whoever mounted it.
absl::Status EnterNetwork(pid_t process) {
  const UniqueFd network(
      open(absl::StrCat("/proc/", process, "/ns/net").c_str(), O_RDONLY | O_CLOEXEC));
  const UniqueFd cgroups(syscall(SYS_open_tree, AT_FDCWD, kCgroupMount,
                                 OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE));
  if (setns(network.get(), CLONE_NEWNET) != 0 || unshare(CLONE_NEWNS) != 0 ||
      mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0 ||
      umount2("/sys", MNT_DETACH) != 0 ||
      mount("sysfs", "/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr) != 0 ||
      syscall(SYS_move_mount, cgroups.get(), "", AT_FDCWD, kCgroupMount, MOVE_MOUNT_F_EMPTY_PATH) !=
          0) {
    return absl::ErrnoToStatus(errno, "the broker cannot enter the container's network namespace");
  }
  return absl::OkStatus();
}

absl::StatusOr<broker::Config> Begin(const Container& first, const DaemonSettings& settings,
                                     pid_t process) {
  absl::Status status = first.CheckDeviceCgroup(process);
  if (status.ok() && settings.options.shared) status = EnterPodCgroup(process);
  if (status.ok()) status = EnterNetwork(process);
  if (status.ok()) status = Harden(~(broker::kOwnCapabilities | settings.capabilities));
  if (!status.ok()) return status;
  return broker::Configure(settings.policy, settings.options);
}

// In the order in which reports show them.
Json OwnerOf(const Description& description) {
  Json owner = Json::object();
  for (const char* field : control::kOwnerFields) {
    if (description.owner.contains(field)) owner[field] = description.owner[field];
  }
  return owner;
}

// Serves the containers once the first has begun, and exits when the last has ended.
class Daemon {
 public:
  Daemon(std::shared_ptr<const Container> first, const DaemonSettings& settings,
         broker::Sandbox& sandbox)
      : first_(std::move(first)), settings_(settings), sandbox_(sandbox) {}

  // The container has begun. Returns false if there is no thread to serve it.
  bool Serve(const std::shared_ptr<const Container>& container,
             const std::shared_ptr<broker::Member>& member,
             const std::shared_ptr<const broker::Listener>& listener) {
    const auto end = [=, this] {
      member->Finish();
      if (container != first_) container->RemoveFolder(true);
      shutdown(container->server.get(), SHUT_RDWR);
      Release();
    };
    // Off the loop's thread, as a log's reader may be slow.
    const auto hung_up = [end] {
      if (!StartDetached(end)) end();
    };
    ++holders_;
    if (!broker::Serve(member, listener, hung_up)) return false;
    return StartDetached([=, this] { AcceptAll(container, member); });
  }

 private:
  void Release() {
    if (--holders_ != 0) return;
    sandbox_.Finish();
    first_->RemoveFolder(true);
    _exit(0);
  }

  void AcceptAll(const std::shared_ptr<const Container>& container,
                 const std::shared_ptr<broker::Member>& member) {
    while ((PollNow(container->server.get(), POLLRDHUP) & POLLRDHUP) == 0) {
      const auto client = std::make_shared<UniqueFd>(AcceptRoot(container->server));
      const auto answer = [=, this] {
        const Kind kind = Container::Receive(*client).kind;
        if (kind == Kind::kJoin) ServeExec(*container, member, *client);
        if (kind == Kind::kAdd && settings_.options.shared) Add(*client);
      };
      if (!*client || !StartDetached(answer)) usleep(10'000);  // it may be out of fds or threads
    }
  }

  // Each `exec` brings a listener of its own.
  static void ServeExec(const Container& container, const std::shared_ptr<broker::Member>& member,
                        const UniqueFd& client) {
    const std::string file = ExecFile(container.description.folder, PeerOf(client.get()).pid);
    const std::shared_ptr<const broker::Listener> listener = container.TakeListener(client);
    if (listener && broker::Serve(member, listener, [file] { unlink(file.c_str()); })) {
      Container::Acknowledge(client);
    }
  }

  // The pod's layers change only by `rdmashim apply`. Only the container's own files are read now.
  absl::StatusOr<broker::Config> Prepare(Container& container,
                                         std::optional<audit::Destination>& log) const {
    const Description& described = container.description;
    absl::StatusOr<policy::PolicyFiles> policy =
        policy::WithNamedPolicies(sandbox_.policy(), described.policies);
    if (!policy.ok()) return policy.status();
    absl::StatusOr<broker::Config> config = broker::Configure(
        *std::move(policy), {.narrowing = {.nodes = described.nodes}, .shared = true});
    if (!config.ok()) return config;
    const absl::StatusOr<protocol::Confinement> confinement = broker::ConfinementFor(*config);
    if (!confinement.ok()) return confinement.status();
    container.confinement = *confinement;
    container.server = ContainerSocket(described.folder, SocketEnd::kListening);
    if (!container.server)
      return absl::ErrnoToStatus(errno, "cannot listen in " + described.folder);
    if (const policy::Policy& settings = config->layers().settings();
        !audit::Destination::IsInherited(settings.audit_file())) {
      absl::StatusOr<std::optional<audit::Destination>> opened = audit::OpenAuditLog(settings);
      if (!opened.ok()) return opened.status();
      log = *std::move(opened);
    }
    return config;
  }

  // Sends the plan, and takes the container's own stream if that is the log.
  bool Offer(const UniqueFd& client, const broker::Config& config,
             std::optional<audit::Destination>& log) const {
    BundlePlan plan = BundlePlan::For(config);
    plan.command = absl::StrCat("/proc/", getpid(), "/exe");
    plan.shim = ShimIn(first_->description.folder);
    plan.installed_shim = settings_.installed_shim;
    const std::string file = config.layers().settings().audit_file();
    if (!SendJson(client, nlohmann::json{{"plan", plan}, {"audit_file", file}})) return false;
    if (!audit::Destination::IsInherited(file)) return true;
    char byte = 0;
    UniqueFd stream;
    if (!ReceiveWithFd(client.get(), &byte, 1, stream)) return false;
    absl::StatusOr<audit::Destination> opened =
        audit::Destination::Open(absl::StrCat("/dev/fd/", stream.get()));
    if (!opened.ok()) return false;
    log = *std::move(opened);
    return true;
  }

  void Add(const UniqueFd& client) {
    const auto container = std::make_shared<Container>();
    const nlohmann::json described = ReceiveJson(client, container->lock);
    if (!described.is_object()) return;
    container->description = described;
    ++holders_;
    const absl::Cleanup release = [this] { Release(); };
    std::optional<audit::Destination> log;
    absl::StatusOr<broker::Config> config = Prepare(*container, log);
    if (!config.ok()) SendJson(client, {{"error", std::string(config.status().message())}});
    if (!config.ok() || !Offer(client, *config, log) ||
        Container::Receive(client).kind != Kind::kJoin)
      return;

    absl::Cleanup remove = [&] { container->RemoveFolder(false); };
    const std::shared_ptr<const broker::Listener> listener = container->TakeListener(client);
    if (!listener) return;
    Container::Acknowledge(client);
    pid_t process = 0;
    const UniqueFd hook = container->AwaitHook(*listener, process);
    if (!hook) return;
    absl::Status status = container->CheckDeviceCgroup(process);
    const absl::StatusOr<std::shared_ptr<broker::Member>> member =
        status.ok()
            ? sandbox_.Add(*std::move(config), std::move(log), OwnerOf(container->description))
            : status;
    status = member.status();
    if (status.ok() && !Serve(container, *member, listener)) {
      status = absl::ResourceExhaustedError(
          "the pod's broker has no thread; raise the pod's limit on processes");
    }
    Container::AnswerHook(hook, status, *listener);
    if (status.ok()) std::move(remove).Cancel();
  }

  const std::shared_ptr<const Container> first_;
  const DaemonSettings& settings_;
  broker::Sandbox& sandbox_;
  std::atomic<int> holders_ = 0;  // the containers that run or are being added
};

[[noreturn]] void GiveUp(const Container& first) {
  first.RemoveFolder(false);
  _exit(kFailureStatus);
}

}  // namespace

void RunContainerDaemon(Container container, DaemonSettings settings) {
  RaiseLimits();
  AvoidStarving();
  BlockAllSignals();

  const auto first = std::make_shared<const Container>(std::move(container));
  std::optional<audit::Destination>& log = settings.log;
  Detach(Leave::kSession, {first->server.get(), first->lock.get(), log ? log->fd() : -1,
                           log ? log->folder_fd() : -1});
  ForkUnderResumingParent();
  // Again, so that a client learns this process's id from the socket.
  listen(first->server.get(), 64);

  pollfd runtime = {first->server.get(), POLLIN, 0};
  UniqueFd client = poll(&runtime, 1, 30'000) == 1 ? AcceptRoot(first->server) : UniqueFd();
  const std::shared_ptr<const broker::Listener> listener =
      Container::Receive(client).kind == Kind::kJoin ? first->TakeListener(client) : nullptr;
  if (!listener) GiveUp(*first);
  Container::Acknowledge(client);

  pid_t process = 0;
  client = first->AwaitHook(*listener, process);
  if (!client) GiveUp(*first);
  // Before Begin enters the container's namespaces, where the host could not reach it.
  const std::string id = audit::NewSandboxId();
  control::Servers servers = control::ListenAs(id);
  const Json owner = OwnerOf(first->description);
  absl::StatusOr<broker::Config> config = Begin(*first, settings, process);
  const absl::Status status =
      config.ok() ? control::MarkServing(first->description.folder, id, owner) : config.status();
  if (!status.ok()) {
    Log(LogLevel::kError, std::string(status.message()));
    PointAtNull(STDERR_FILENO);
    Container::AnswerHook(client, status, *listener);
    GiveUp(*first);
  }

  broker::Sandbox sandbox(id, *std::move(config), std::move(log), owner);
  const std::string cgroup = CgroupOf(process, "pids");
  sandbox.NoteProcess(process, settings.options.shared ? ParentOf(cgroup) : cgroup);
  broker::ServeControl(sandbox, std::move(servers));
  Daemon daemon(first, settings, sandbox);
  if (!daemon.Serve(first, sandbox.first(), listener)) GiveUp(*first);
  PointAtNull(STDERR_FILENO);  // the engine reads the runtime's output to its end
  Container::AnswerHook(client, status, *listener);
  client = UniqueFd();
  while (true) sandbox.common().loop.Step();
}

}  // namespace rdmashim::oci
