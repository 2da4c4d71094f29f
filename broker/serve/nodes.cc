#include "broker/serve/nodes.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/credentials.h"
#include "broker/core/fd_limit.h"
#include "broker/core/passed_fds.h"
#include "broker/stages/vetting.h"
#include "host/nodes.h"

namespace rdmashim::broker {
namespace {

using Node = grant::RdmaNode;

bool IsHidden(const Config& config, const Node& node) {
  return config.policy.enforce() && !node.granted;
}

// Runs `work`, which returns a Result, with the caller's rights to files.
template <typename Work>
Result AsCaller(const Call& call, Work work) {
  const absl::StatusOr<Credentials> caller = call.ReadCredentials();
  if (absl::IsAborted(caller.status())) return -EINTR;
  Result result = -EACCES;
  return caller.ok() && caller->Impersonate([&] { result = work(); }) ? result : -EACCES;
}

// A process may have just died, with its fds not yet let go. `fd` then moves into their place.
void MakeRoom(const Call& call, UniqueFd& fd) {
  if (MayKeep(fd.get())) return;
  call.sandbox.sessions.EndExited();
  if (UniqueFd lowest(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0)); lowest) fd = std::move(lowest);
}

// Makes the record for an open node, and describes it to the shim. Returns 0, or the refusal.
Result Wrap(Vetting& vetting, UniqueFd fd, const Node& node, DeviceFile& file) {
  const Call& call = vetting.call();
  if (call.session->IsFull()) {
    return vetting.Reject(EMFILE, absl::StrCat("a process may have ", Session::kMostFiles,
                                               " RDMA nodes open; close some"));
  }
  if (!MayKeep(fd.get())) return vetting.Reject(ENFILE, kOutOfFds);
  protocol::FileInfo info = {static_cast<uint8_t>(fcntl(fd.get(), F_GETSIG)), protocol::kCmDriver};
  if (node.device) {
    const verbs::Vendor* vendor = Uverbs::FindVendor(fd.get());
    if (vendor == nullptr) {
      return vetting.Reject(EOPNOTSUPP,
                            "the tables have no row for its driver; leave it out of rdma.devices");
    }
    info.driver = vendor->driver;
    file.verbs =
        std::make_shared<VerbsFile>(std::move(fd), *node.device, *vendor, call.sandbox.ledger);
  } else {
    file.cm = std::make_shared<CmFile>(std::move(fd), call.sandbox.loop);
  }
  call.mailbox().file = info;
  return 0;
}

int NextTag() {
  constexpr unsigned kTags = 64;
  static std::atomic<unsigned> opened = 0;
  return static_cast<int>(opened++ % kTags + 1);
}

// In a container, a node has the owner and mode that the spec gives it.
Result CheckSpecMode(const Call& call, int rights) {
  const absl::StatusOr<Credentials> caller = call.ReadCredentials();
  if (absl::IsAborted(caller.status())) return -EINTR;
  if (!caller.ok()) return -EACCES;
  const auto node =
      std::ranges::find(*call.sandbox.config.grant.nodes, call.operand, &host::HostNode::number);
  const bool in_group =
      caller->fsgid == node->group || std::ranges::count(caller->groups, node->group) != 0;
  const auto held = static_cast<int>(node->mode >> (caller->fsuid == node->user ? 6
                                                    : in_group                  ? 3
                                                                                : 0));
  const bool overrides = (caller->capabilities & CapabilityBit(CAP_DAC_OVERRIDE)) != 0;
  return overrides || (held & rights) == rights ? 0 : -EACCES;
}

// With the broker's own credentials, which is what makes the program's writes to an RDMA node fail.
// Returns 0, or why not.
Result OpenForCaller(Vetting& vetting, const std::string& path, int access, UniqueFd& fd) {
  const Call& call = vetting.call();
  const int rights = access == O_RDONLY ? R_OK : R_OK | W_OK;
  const auto check_host_mode = [&]() -> Result {
    return syscall(SYS_faccessat2, AT_FDCWD, path.c_str(), rights, AT_EACCESS) == 0 ? 0 : -errno;
  };
  const Result permitted = call.sandbox.config.grant.nodes ? CheckSpecMode(call, rights)
                                                           : AsCaller(call, check_host_mode);
  if (permitted != 0) return permitted;
  fd = UniqueFd(
      open(path.c_str(), access | O_CLOEXEC | O_NOCTTY | (call.open_flags() & O_NONBLOCK)));
  if (!fd) return -errno;
  if (NodeNumber(fd.get()) == call.operand) return 0;
  return vetting.Reject(ENOENT, "it is not the node that the kernel names; remake it");
}

Result GiveToCaller(const Call& call, int fd) {
  return call.listener->AddFd(call.notification.id, fd, (call.open_flags() & O_CLOEXEC) != 0);
}

Result Open(Vetting& vetting, const Node& node) {
  const Call& call = vetting.call();
  UniqueFd fd;
  if (const Result error = OpenForCaller(vetting, node.path, O_RDWR, fd); error != 0) return error;
  if (fcntl(fd.get(), F_SETSIG, NextTag()) != 0) return -errno;
  MakeRoom(call, fd);
  const int ours = fd.get();
  DeviceFile file;
  if (const Result refusal = Wrap(vetting, std::move(fd), node, file); refusal != 0) return refusal;
  const Result theirs = GiveToCaller(call, ours);
  if (theirs >= 0) call.session->Put(static_cast<int>(theirs), std::move(file));
  return theirs;
}

// Each open is a fresh one, as the driver keeps a mapping's state in the file. The broker keeps no
// duplicate, which would keep the program's GPU memory allocated.
Result OpenGpu(const Call& call, const grant::GpuNode& node) {
  Vetting vetting(call, "open", {{"path", node.path}});
  if (node.need) vetting.Require(*node.need, node.granted);
  if (call.sandbox.config.policy.enforce() && !node.granted) {
    vetting.Finish();
    return -ENOENT;
  }
  UniqueFd fd;
  const int access = (call.open_flags() & O_ACCMODE) == O_RDONLY ? O_RDONLY : O_RDWR;
  const Result error = OpenForCaller(vetting, node.path, access, fd);
  call.mailbox().file = {};
  static std::atomic<bool> checked = false;
  if (!checked.exchange(true) && ::access("/dev/nvidia-uvm", F_OK) != 0) {
    call.LeaveMessage(
        "CUDA needs /dev/nvidia-uvm, and cannot load it from a sandbox; first run "
        "`nvidia-modprobe -u -c 0`");
  }
  return vetting.Finish(error != 0 ? error : GiveToCaller(call, fd.get()));
}

}  // namespace

void LookupNode(const Call& call) { call.Reply(call.sandbox.config.LookUpNode(call.operand)); }

Result OpenNode(const Call& call) {
  const Config& config = call.sandbox.config;
  if (config.grant.IsLeftOut(call.operand)) return config.UnknownNodeError(call.operand);
  if (const std::optional<grant::GpuNode> gpu =
          config.grant.FindGpuNode(config.policy, call.operand)) {
    return OpenGpu(call, *gpu);
  }
  const std::optional<Node> node = config.grant.FindRdmaNode(call.operand);
  if (!node) return config.UnknownNodeError(call.operand);

  Vetting vetting(call, "open", {{"path", node->path}});
  // Libraries open what they can see just to look. They do not see a hidden node, and so opening
  // one is no such probe.
  const bool hidden = IsHidden(config, *node);
  if (node->device) vetting.RequireDevice(*node->device, !hidden, ENOENT);
  return vetting.Finish(hidden ? -ENOENT : Open(vetting, *node));
}

Result Adopt(const Call& call) {
  UniqueFd fd = ReceivePassedFd(TakeFdSocket(call));
  if (!fd) return -EBADF;
  const std::optional<dev_t> number = NodeNumber(fd.get());
  const std::optional<Node> node =
      number ? call.sandbox.config.grant.FindRdmaNode(*number) : std::nullopt;
  if (!node || IsHidden(call.sandbox.config, *node)) return -ENOTTY;
  Vetting vetting(call, "adopt", {{"fd", call.fd}});
  // The kernel checks who opened the file (EACCES) before it finds the write too short (EINVAL).
  if (write(fd.get(), "", 1) >= 0 || errno != EINVAL) {
    return vetting.Finish(
        vetting.Reject(EACCES, "it was opened outside this sandbox; open the device here"));
  }
  MakeRoom(call, fd);
  DeviceFile file;
  if (Wrap(vetting, std::move(fd), *node, file) == 0) call.session->Put(call.fd, std::move(file));
  return vetting.Finish();
}

Result Close(const Call& call) {
  call.session->doorbell_thread().Flush();
  call.session->Drop(call.fd);
  return 0;
}

void OpenFile(const Call& call) {
  constexpr int kPassed =
      O_ACCMODE | O_APPEND | O_TRUNC | O_NONBLOCK | O_SYNC | O_DIRECT | O_NOATIME;
  const auto flags = static_cast<int>(call.operand);
  const std::optional<sandbox::LandlockRuleset>& landlock = call.sandbox.config.landlock;

  // Only the name is taken from the program's fd. It is looked up afresh, under the rules.
  std::error_code error;
  const std::string path = std::filesystem::read_symlink(
      absl::StrCat("/proc/", call.notification.thread, "/fd/", call.fd), error);
  if (!landlock) return call.Reply(-EACCES);
  UniqueFd file;
  const Result result = AsCaller(call, [&]() -> Result {
    const UniqueFd found = !error ? landlock->FindNewFile(path) : UniqueFd();
    if (!found) return -EACCES;
    file = UniqueFd(
        open(absl::StrCat("/proc/self/fd/", found.get()).c_str(), (flags & kPassed) | O_CLOEXEC));
    return file ? 0 : -errno;
  });
  if (result != 0) {
    call.Reply(result);
  } else {
    call.listener->ReplyWithFd(call.notification.id, file.get(), (flags & O_CLOEXEC) != 0);
  }
}

}  // namespace rdmashim::broker
