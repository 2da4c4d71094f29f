#include "broker/serve/gpu.h"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <atomic>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "broker/core/passed_fds.h"
#include "broker/serve/nodes.h"
#include "broker/stages/vetting.h"
#include "dmabuf/abi.h"
#include "nvidia/escapes.h"
#include "nvidia/table.h"
#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

using nvidia::Escape;
using nvidia::Subcommand;
using policy::Key;

constexpr const char* kNotInTables =
    "the tables lack it for this driver; if a stock program needs it, report this line";

void RequireCapability(Vetting& vetting, uint32_t capabilities, int error) {
  if (capabilities == nvidia::kNever) {
    vetting.Reject(error, "no policy allows it; run this outside the sandbox");
  } else if (capabilities != nvidia::kAny) {
    vetting.Require({.key = Key::kGpuCapabilities, .value = capabilities, .error = error});
  }
}

void RequireRow(Vetting& vetting, const nvidia::Row* row, int error) {
  if (row == nullptr) {
    vetting.Reject(error, kNotInTables);
  } else {
    RequireCapability(vetting, row->capabilities, error);
  }
}

Result VetUvm(const Call& call, uint32_t request) {
  const nvidia::Row* row = nvidia::FindUvmRequest(request, call.sandbox.config.grant.gpus.driver());
  Vetting vetting(call, row == nullptr ? "UVM" : row->name, {{"request", request}});
  RequireRow(vetting, row, ENOSYS);
  return vetting.Finish();
}

// Only under an unknown driver does the filter trap an escape that has no row.
Result RefuseUnknownSize(const Call& call, const Escape& like, uint32_t request) {
  Vetting vetting(call, like.name, {{"size", _IOC_SIZE(request)}});
  return vetting.Finish(vetting.Reject(EINVAL, kNotInTables));
}

// Returns 0, or why it could not.
Result ReadWord(const Call& call, uint64_t address, uint32_t& word) {
  const iovec to = {&word, sizeof word};
  const iovec from = {reinterpret_cast<void*>(address), sizeof word};  // NOLINT(performance-*)
  const SharedFd memory = call.session->memory();
  if (memory == nullptr) {
    if (process_vm_readv(call.notification.thread, &to, 1, &from, 1, 0) == sizeof word) return 0;
    // Yama, or the container's profile, keeps the broker out. The process may still let it in.
    return errno == EPERM || errno == ENOSYS ? -protocol::kAsksForMemory : -EFAULT;
  }
  if (!HasThread(call.session->process(), call.notification.thread)) return -EACCES;
  const bool whole =
      pread(memory->get(), &word, sizeof word, static_cast<off_t>(address)) == sizeof word;
  return whole ? 0 : -EFAULT;
}

Json InnerArguments(Subcommand subcommand, uint32_t number, const nvidia::Row* row) {
  const char* const key = subcommand == Subcommand::kClass     ? "class"
                          : subcommand == Subcommand::kControl ? "cmd"
                                                               : "function";
  Json arguments = {{key, absl::StrFormat("%#x", number)}};
  if (row != nullptr) arguments["name"] = row->name;
  return arguments;
}

Result VetInner(const Call& call, const Escape& escape) {
  uint32_t number = 0;
  if (const Result read = ReadWord(call, call.operand + escape.subcommand_offset, number);
      read != 0) {
    return read;
  }
  const nvidia::Row* row =
      nvidia::FindSubcommand(escape.subcommand, number, call.sandbox.config.grant.gpus.driver());
  Vetting vetting(call, escape.name, nullptr);
  vetting.Distinguish(number);
  RequireCapability(vetting, escape.capabilities, EINVAL);
  const bool whole_escape = vetting.refused();
  if (!whole_escape) RequireRow(vetting, row, EOPNOTSUPP);
  if (vetting.recorded()) vetting.SetArguments(InnerArguments(escape.subcommand, number, row));
  const Result refusal = vetting.Finish();
  return refusal == 0 || whole_escape ? refusal : -protocol::kRefusedInStatus;
}

bool IsNvidiaFd(const Call& call) {
  struct stat status {};
  // If that cannot be seen, as under hidepid, it may be.
  if (stat(absl::StrCat("/proc/", call.notification.thread, "/fd/", call.fd).c_str(), &status) !=
      0) {
    return true;
  }
  return S_ISCHR(status.st_mode) && major(status.st_rdev) == nvidia::kNvidiaMajor;
}

// A verdict by number holds whatever the fd is, as another thread may swap that.
Result VetEscape(const Call& call, const Escape& escape) {
  const bool inspected =
      escape.subcommand != Subcommand::kNone && escape.subcommand != Subcommand::kExport;
  if (inspected && call.session != nullptr) return VetInner(call, escape);
  Vetting vetting(call, escape.name, {{"fd", call.fd}});
  RequireCapability(vetting, escape.capabilities, EINVAL);
  if (escape.subcommand == Subcommand::kExport)
    vetting.Require({.key = Key::kDmabuf, .error = EINVAL});
  if (escape.subcommand == Subcommand::kExport || (inspected && IsNvidiaFd(call)))
    vetting.RejectAsDirect();
  return vetting.Finish();
}

// The files that an export works on. The broker has them for this one call.
struct ExportFiles {
  UniqueFd gpu;
  UniqueFd control;  // none if the shim found no owner of the client
  UniqueFd dmabuf;   // for an append
};

bool OwnsClient(const UniqueFd& control, uint32_t client) {
  return NodeNumber(control.get()) == makedev(nvidia::kNvidiaMajor, nvidia::kControlMinor) &&
         dmabuf::OwnsClient(client, [&](nvidia::Control& question) {
           return ioctl(control.get(), nvidia::kControlRequest, &question);
         });
}

// Returns the status, or minus an errno. Edits `argument` as the driver would.
Result Export(Vetting& vetting, const Escape& escape, const ExportFiles& files,
              std::span<std::byte> argument) {
  const Call& call = vetting.call();
  const auto refuse = [&](uint32_t status, const std::string& reason) {
    vetting.Reject(EACCES, reason);
    return Result{status};
  };
  vetting.Require({.key = Key::kDmabuf});
  if (vetting.refused()) return nvidia::kNotSupported;
  const Config& config = call.sandbox.config;
  const std::optional<grant::GpuNode> node =
      config.grant.gpus.Find(config.policy, NodeNumber(files.gpu.get()).value_or(0));
  if (!node || node->kind != nvidia::NodeKind::kGpu) return -EINVAL;
  vetting.Require(*node->need, node->granted);
  if (vetting.refused()) return -EINVAL;

  auto head = verbs::Load<dmabuf::ExportHead>(argument);
  const int32_t theirs = head.fd;
  if (head.totalObjects > dmabuf::kMostExportedObjects) {
    return refuse(nvidia::kInvalidArgument,
                  absl::StrCat("a dma-buf may have ", dmabuf::kMostExportedObjects,
                               " objects at most; export the range in pieces"));
  }
  // The driver would export any client's memory for anyone.
  constexpr const char* kForeign =
      "the client is not on an nvidiactl file of this process; export only the program's own "
      "memory";
  if (!OwnsClient(files.control, head.hClient)) return refuse(nvidia::kInvalidClient, kForeign);
  if (theirs >= 0 && !files.dmabuf) return nvidia::kOperatingSystemError;

  verbs::Store(argument, theirs >= 0 ? files.dmabuf.get() : theirs);
  if (ioctl(files.gpu.get(), nvidia::EscapeRequest(escape.number, escape.size), argument.data()) !=
      0) {
    return -errno;
  }
  const auto status = verbs::Load<uint32_t>(argument, escape.status_offset);
  const UniqueFd made(status == 0 && theirs == -1 ? verbs::Load<int32_t>(argument) : -1);
  verbs::Store(argument, theirs);
  if (!made) return status;
  // It may have been freed meanwhile, and its handle have gone to someone else.
  if (!OwnsClient(files.control, head.hClient)) return refuse(nvidia::kInvalidClient, kForeign);
  const Result fd = call.listener->AddFd(call.notification.id, made.get(), true);
  if (fd < 0) return fd == -EINTR ? -protocol::kUnknownFile : nvidia::kOperatingSystemError;
  verbs::Store(argument, static_cast<int32_t>(fd));
  return 0;
}

}  // namespace

void VetGpuIoctl(const Call& call, uint32_t request) {
  const Escape* escape = nvidia::FindEscape(request);
  const Escape* like = nvidia::FindEscapeOfOtherSize(request);
  const Result refusal = escape != nullptr ? VetEscape(call, *escape)
                         : like != nullptr ? RefuseUnknownSize(call, *like, request)
                                           : VetUvm(call, request);
  call.ContinueUnless(refusal);
}

Result ReceiveMemory(const Call& call) {
  UniqueFd memory = ReceivePassedFd(TakeFdSocket(call));
  struct stat lent {};
  struct stat real {};
  const std::string path = absl::StrCat("/proc/", call.session->process(), "/mem");
  if (fstat(memory.get(), &lent) != 0 || stat(path.c_str(), &real) != 0 ||
      lent.st_dev != real.st_dev || lent.st_ino != real.st_ino) {
    Vetting vetting(call, "ioctl", nullptr);
    return vetting.Finish(vetting.Reject(
        EACCES, "the broker cannot read this process's NVIDIA requests; keep it dumpable"));
  }
  call.session->SetMemory(std::move(memory));
  return 0;
}

Result ExportDmabuf(const Call& call) {
  const UniqueFd socket = TakeFdSocket(call);
  const ExportFiles files = {ReceivePassedFd(socket), ReceivePassedFd(socket),
                             ReceivePassedFd(socket)};
  const Escape* escape = nvidia::FindEscape(static_cast<uint32_t>(call.operand));
  if (escape == nullptr || escape->subcommand != Subcommand::kExport) return -EINVAL;
  if (!files.gpu) return -protocol::kUnknownFile;

  // The one read of the program's bytes.
  protocol::Slot& mailbox = call.mailbox();
  std::vector<std::byte> argument(mailbox.request.begin(), mailbox.request.begin() + escape->size);
  const auto head = verbs::Load<dmabuf::ExportHead>(argument);
  Vetting vetting(call, escape->name,
                  {{"fd", head.fd},
                   {"hClient", absl::StrFormat("%#x", head.hClient)},
                   {"totalObjects", head.totalObjects},
                   {"totalSize", head.totalSize}});
  const Result status = Export(vetting, *escape, files, argument);
  vetting.Finish();
  if (status < 0) return status;
  verbs::Store(std::span(argument).subspan(escape->status_offset), static_cast<uint32_t>(status));
  std::ranges::copy(argument, mailbox.response.begin());
  return 0;
}

}  // namespace rdmashim::broker
