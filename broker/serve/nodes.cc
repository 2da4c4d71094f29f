#include "broker/serve/nodes.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <atomic>

#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/files.h"
#include "broker/notify/fd_limit.h"
#include "broker/nvidia/gpu_needs.h"
#include "broker/session/caller_namespaces.h"
#include "broker/session/passed_fds.h"
#include "broker/stages/needs.h"
#include "confine/device_program.h"
#include "grant/other_nodes.h"
#include "host/netlink.h"

namespace rdmashim::broker {
namespace {

int NextTag() {
  constexpr unsigned kTags = protocol::PortGids::kTag - 1;
  static std::atomic<unsigned> opened = 0;
  return static_cast<int>(opened++ % kTags + 1);
}

// In a container, a node has the owner and mode that the spec gives it.
Result CheckSpecMode(const Call& call, const std::vector<host::HostNode>& nodes, int rights) {
  const absl::StatusOr<Credentials> caller = call.ReadCredentials();
  if (absl::IsAborted(caller.status())) return -EINTR;
  if (!caller.ok()) return -EACCES;
  const auto node = std::ranges::find(nodes, call.operand, &host::HostNode::number);
  const bool in_group =
      caller->fsgid == node->group || std::ranges::count(caller->groups, node->group) != 0;
  const int shift = caller->fsuid == node->user ? 6 : in_group ? 3 : 0;
  const auto held = static_cast<int>(node->mode >> shift);
  const bool overrides = (caller->capabilities & CapabilityBit(CAP_DAC_OVERRIDE)) != 0;
  return overrides || (held & rights) == rights ? 0 : -EACCES;
}

Result GiveToCaller(const Call& call, int fd) {
  return call.listener->AddFd(call.notification.id, fd, (call.open_flags() & O_CLOEXEC) != 0);
}

policy::Needs RdmaNodeNeeds(const grant::RdmaNode& node, bool hidden) {
  policy::Needs needs;
  if (!node.device) return needs;
  // Libraries open what they can see just to look. They do not see a hidden node, and so opening
  // one is no such probe.
  policy::Need need = DeviceNeed(*node.device, !hidden);
  need.error = ENOENT;
  needs.Add(need);
  return needs;
}

std::optional<grant::OtherNode> FindOtherNode(dev_t number) {
  for (grant::OtherNode& other : grant::OtherNodes()) {
    if (other.node.number == number) return std::move(other);
  }
  return std::nullopt;
}

}  // namespace

Result NodeService::Open(const Call& call) const {
  const grant::Grant& grant = config_.grant;
  const dev_t number = call.operand;
  if (grant.IsMissingFromSpec(number)) return RefuseUnknown(call);
  const std::optional<grant::GpuNode> gpu = grant.FindGpuNode(number);
  const std::optional<grant::RdmaNode> rdma = gpu ? std::nullopt : grant.FindRdmaNode(number);
  if (!gpu && !rdma) return RefuseUnknown(call);

  const bool hidden = gpu ? gpu->hidden : rdma->hidden;
  policy::Needs needs = gpu ? GpuNodeNeeds(*gpu) : RdmaNodeNeeds(*rdma, hidden);
  // A node that needs nothing itself, such as rdma_cm, is hidden when no device is granted.
  if (hidden) needs.Fail(-ENOENT);
  const policy::Verdict verdict = policy::Judge(config_.layers(), needs);
  const MayBlock opening;  // the first open of a GPU starts it
  const Executed done = !verdict.runs() ? Executed{-ENOENT}
                        : gpu           ? OpenGpu(call, *gpu)
                                        : OpenRdma(call, *rdma);
  const auto describe = [&] {
    return Description{"open", {{"path", gpu ? gpu->path : rdma->path}}};
  };
  recorder_.Record(call, std::move(needs), verdict, describe, done.violation);
  return done.result;
}

// The broker opens no other node. If a key has shut this one, the program is told which.
Result NodeService::RefuseUnknown(const Call& call) const {
  const std::optional<grant::OtherNode> other = FindOtherNode(call.operand);
  if (other && config_.layers().Refuses({.key = other->key})) {
    policy::Needs needs;
    needs.Add({.key = other->key});
    const policy::Verdict verdict = policy::Judge(config_.layers(), needs);
    recorder_.Record(call, std::move(needs), verdict, [&] {
      return Description{"open", {{"path", other->node.path}}};
    });
  }
  return config_.UnknownNodeError(call.operand);
}

Executed NodeService::OpenRdma(const Call& call, const grant::RdmaNode& node) const {
  if (node.device && !SharesNetwork(call.notification.thread) && host::HasExclusiveNamespaces()) {
    return Executed::Refusal(EPERM, kOtherNetwork);
  }
  UniqueFd fd;
  if (Executed opened = OpenPath(call, node.path, O_RDWR, fd); opened.result != 0) return opened;
  if (fcntl(fd.get(), F_SETSIG, NextTag()) != 0) return {-errno};
  ReclaimFds(fd);
  const int ours = fd.get();
  DeviceFile file;
  if (Executed kept = MakeDeviceFile(call, std::move(fd), node, file); kept.result != 0)
    return kept;
  const Result theirs = GiveToCaller(call, ours);
  if (theirs >= 0) call.session->Put(static_cast<int>(theirs), std::move(file));
  return {theirs};
}

// Each open is a fresh one, as the driver keeps a mapping's state in the file. The broker keeps no
// duplicate, which would keep the program's GPU memory allocated.
Executed NodeService::OpenGpu(const Call& call, const grant::GpuNode& node) const {
  UniqueFd fd;
  const int access = (call.open_flags() & O_ACCMODE) == O_RDONLY ? O_RDONLY : O_RDWR;
  Executed opened = OpenPath(call, node.path, access, fd);
  call.mailbox().file = {};
  static std::atomic<bool> checked = false;
  if (!checked.exchange(true) && !Exists(config_.grant.SourceOf("/dev/nvidia-uvm"))) {
    call.LeaveMessage(
        "CUDA needs /dev/nvidia-uvm, and cannot load it from a sandbox; first run "
        "`nvidia-modprobe -u -c 0`");
  }
  if (opened.result == 0 && node.need) given_.Note(*node.need);
  if (opened.result == 0) opened.result = GiveToCaller(call, fd.get());
  return opened;
}

// The caller's rights are checked, but the open is made with the broker's own credentials. The
// kernel takes a write to an RDMA node only from those that opened it, so the program's own writes
// fail.
Executed NodeService::OpenPath(const Call& call, const std::string& path, int access,
                               UniqueFd& fd) const {
  const pid_t thread = call.notification.thread;
  if (const auto allowed = labels_.Of(thread).nodes; allowed && !allowed->contains(call.operand)) {
    return Executed::Refusal(
        EACCES,
        "the process's own Landlock ruleset forbids it, or the broker may not see that ruleset; "
        "open the device before landlock_restrict_self");
  }
  const int rights = access == O_RDONLY ? R_OK : R_OK | W_OK;
  const auto check_host_mode = [&]() -> Result {
    return syscall(SYS_faccessat2, AT_FDCWD, path.c_str(), rights, AT_EACCESS) == 0 ? 0 : -errno;
  };
  const Result permitted = config_.scope.deployment.imposed
                               ? CheckSpecMode(call, *config_.grant.nodes, rights)
                               : call.AsCaller(check_host_mode);
  if (permitted == -EPERM && Exists(confine::kWatcherCgroup)) {
    return Executed::Refusal(EPERM,
                             "this Slurm node gives its devices only to jobs; run this in a job, "
                             "or have the user named in /etc/rdmashim/exempt-users");
  }
  if (permitted != 0) return {permitted};
  const std::string source = config_.grant.SourceOf(path);
  if (!HasNodeInRoot(thread, path, source)) {
    return Executed::Refusal(ENOENT,
                             "the process's root folder does not have it; mount /dev there");
  }
  fd = UniqueFd(
      open(source.c_str(), access | O_CLOEXEC | O_NOCTTY | (call.open_flags() & O_NONBLOCK)));
  if (!fd) return {-errno};
  if (NodeNumber(fd.get()) == call.operand) return {0};
  return Executed::Refusal(ENOENT, "it is not the node that the kernel names; remake it");
}

// The fds of a process that has just died are open until the event loop sees its death. Without
// this, the next open could be refused for want of room that is about to be free.
void NodeService::ReclaimFds(UniqueFd& fd) const {
  if (MayKeep(fd.get())) return;
  sessions_.EndExited();
  if (UniqueFd lowest(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0)); lowest) fd = std::move(lowest);
}

// Makes the broker's `file` for an open node, and describes it to the shim.
Executed NodeService::MakeDeviceFile(const Call& call, UniqueFd fd, const grant::RdmaNode& node,
                                     DeviceFile& file) const {
  if (call.session->IsFull()) {
    return Executed::Refusal(EMFILE, absl::StrCat("a process may have ", Session::kMostFiles,
                                                  " RDMA nodes open; close some"));
  }
  if (!MayKeep(fd.get())) return Executed::Refusal(ENFILE, kOutOfFds);
  protocol::FileInfo info = {static_cast<uint8_t>(fcntl(fd.get(), F_GETSIG)), protocol::kCmDriver};
  if (node.device) {
    const verbs::Vendor* vendor = Uverbs::FindVendor(fd.get());
    if (vendor == nullptr) {
      return Executed::Refusal(
          EOPNOTSUPP, "the tables have no row for its driver; leave it out of rdma.devices");
    }
    info.driver = vendor->driver;
    file.verbs = std::make_shared<VerbsFile>(std::move(fd), *node.device, *vendor, ledger_);
  } else {
    file.cm = std::make_shared<CmFile>(std::move(fd), loop_);
  }
  call.mailbox().file = info;
  return {0};
}

Result NodeService::Adopt(const Call& call) const {
  UniqueFd fd = ReceivePassedFd(TakeFdSocket(call));
  if (!fd) return -EBADF;
  const std::optional<dev_t> number = NodeNumber(fd.get());
  const std::optional<grant::RdmaNode> node =
      number ? config_.grant.FindRdmaNode(*number) : std::nullopt;
  if (!node || node->hidden) return -ENOTTY;

  const auto describe = [&] { return Description{"adopt", {{"fd", call.fd}}}; };
  // The ledger never charged for an outside file's objects, and would refund their destruction. The
  // kernel checks who opened the file (EACCES) before it finds the write too short (EINVAL).
  if (write(fd.get(), "", 1) >= 0 || errno != EINVAL) {
    return recorder_.Refuse(
        call, {EACCES, "it was opened outside this sandbox; open the device here"}, describe());
  }
  ReclaimFds(fd);
  DeviceFile file;
  const Executed kept = MakeDeviceFile(call, std::move(fd), *node, file);
  if (kept.result == 0) call.session->Put(call.fd, std::move(file));
  recorder_.Record(call, {}, {}, describe, kept.violation);
  return kept.result;
}

bool NodeService::IsWorthObserving(dev_t number) const {
  return confine::IsAmong(config_.guarded, number) || FindOtherNode(number);
}

Result NodeService::Observe(const Call& call) const {
  UniqueFd fd = ReceivePassedFd(TakeFdSocket(call));
  const dev_t number = NodeNumber(fd.get()).value_or(0);
  call.mailbox().file = {};
  policy::Needs needs;
  Executed done = {0};
  std::string path;
  if (const std::optional<grant::RdmaNode> rdma = config_.grant.FindRdmaNode(number)) {
    path = rdma->path;
    needs.Append(RdmaNodeNeeds(*rdma, false));
    done = ObserveRdma(call, std::move(fd), *rdma);
  } else if (const std::optional<grant::GpuNode> gpu = config_.grant.gpus.Find(number)) {
    path = gpu->path;
    needs.Append(GpuNodeNeeds(*gpu));
    call.mailbox().file = {1, protocol::kGpuDriver};
  } else if (const std::optional<grant::OtherNode> other = FindOtherNode(number)) {
    path = other->node.path;
    needs.Add({.key = other->key});
  } else if (confine::IsAmong(config_.guarded, number)) {
    path = absl::StrCat("/dev/char/", major(number), ":", minor(number));
    done = Executed::Refusal(ENOENT,
                             "no policy grants this node, such as umad or issm, which manage the "
                             "fabric; run this program outside the sandbox");
  } else {
    return -ENOTTY;
  }
  if (call.operand == 0) return done.result;  // another process has told of its opening
  const policy::Verdict verdict = policy::Judge(config_.layers(), needs);
  const auto describe = [&] { return Description{"open", {{"path", path}}}; };
  recorder_.Record(call, std::move(needs), verdict, describe, done.violation);
  return done.result;
}

Executed NodeService::ObserveRdma(const Call& call, UniqueFd fd,
                                  const grant::RdmaNode& node) const {
  if (fcntl(fd.get(), F_GETSIG) == 0) fcntl(fd.get(), F_SETSIG, NextTag());
  DeviceFile file;
  Executed kept = MakeDeviceFile(call, std::move(fd), node, file);
  // The broker may not write to this file, and its duplicate would hold ports after their owner.
  if (file.cm) file.cm = std::make_shared<CmFile>(UniqueFd(), loop_);
  if (kept.result == 0) call.session->Put(call.fd, std::move(file));
  return kept;
}

Result CloseNode(const Call& call) {
  const MayBlock tearing_down;
  call.session->doorbell_thread().Flush();
  call.session->Drop(call.fd);
  return 0;
}

}  // namespace rdmashim::broker
