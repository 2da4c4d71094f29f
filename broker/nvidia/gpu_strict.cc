#include "broker/nvidia/gpu_strict.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <bit>

#include "base/files.h"
#include "base/may_block.h"
#include "broker/nvidia/gpu_needs.h"
#include "broker/session/caller_namespaces.h"
#include "broker/session/passed_fds.h"
#include "broker/stages/window_needs.h"
#include "nvidia/strict_table.h"
#include "protocol/call.h"
#include "protocol/gpu_helper.h"

namespace rdmashim::broker {
namespace {

// Returns the file only if it is one of the sandbox's NVIDIA nodes, or a cgroup, whose limits the
// driver may be asked for.
UniqueFd OnlyIfGranted(UniqueFd file, const grant::GpuGrant& gpus) {
  struct statfs mount {};
  if (fstatfs(file.get(), &mount) == 0 && mount.f_type == CGROUP2_SUPER_MAGIC) return file;
  const std::optional<grant::GpuNode> node = gpus.Find(NodeNumber(file.get()).value_or(0));
  return node && !node->hidden ? std::move(file) : UniqueFd();
}

// Returns nothing if the broker may not take them, and the shim has to pass them.
std::optional<LentFiles> Borrow(const Call& call, int parameter_fd) {
  if (const UniqueFd socket = TakeFdSocket(call))
    return LentFiles{ReceivePassedFd(socket), ReceivePassedFd(socket)};
  const auto take = [&](int fd) {
    return UniqueFd(fd < 0 ? -1 : syscall(SYS_pidfd_getfd, call.session->pidfd(), fd, 0));
  };
  if (!HasThread(call.session->process(), call.notification.thread)) return std::nullopt;
  LentFiles files = {take(call.fd), take(parameter_fd)};
  return files.device ? std::optional(std::move(files)) : std::nullopt;
}

// The driver has to be NVIDIA's main one, or the helper would be lent to another of the same
// number.
bool ServesEscapes(const UniqueFd& file) {
  const dev_t number = NodeNumber(file.get()).value_or(0);
  return major(number) == nvidia::kNvidiaMajor && minor(number) != nvidia::kModesetMinor;
}

// A helper would answer with the pids of the broker's namespace. So it only shows whether the
// control succeeds, and then the caller makes it again, from the window, where its status is lost.
Result TryForStatus(const Call& call, GpuHelper& helper, LentFiles files, DecodedGpuCopy& decoded) {
  const std::span<std::byte> response = call.mailbox().response;
  std::ranges::copy(decoded.bytes, response.begin());
  const Result result = helper.Ioctl(std::move(files), nvidia::kControlRequest, decoded.bytes);
  const uint32_t status = verbs::Load<nvidia::Control>(decoded.bytes).status;
  verbs::Store(response.subspan(offsetof(nvidia::Control, status)), status);
  return result == 0 && status == 0 ? -protocol::kAsksForSealed : result;
}

}  // namespace

Result RunGpuCopy(const Call& call, const policy::Layers& layers, const grant::GpuGrant& gpus,
                  const Recorder& recorder) {
  const auto asked = std::bit_cast<protocol::GpuCopy>(call.operand);
  std::optional<LentFiles> files = Borrow(call, asked.parameter_fd);
  if (!files) return -protocol::kUnknownFile;
  if (!gpus.reachable() || !ServesEscapes(files->device)) return -ENOTTY;
  // Check even without gpu.strict, as a program can choose this op under any policy.
  if (!gpus.ties_clients_to_files())
    return recorder.Refuse(call, {EACCES, grant::kStrictNeedsClientCheck}, {"ioctl"});
  if (files->parameter) files->parameter = OnlyIfGranted(std::move(files->parameter), gpus);

  DecodedGpuCopy decoded = DecodeGpuCopy(call.mailbox(), asked.request, gpus.driver());
  policy::Needs needs = GpuCopyNeeds(layers, decoded);
  if (decoded.ioctl.subcommand && decoded.ioctl.row == nullptr &&
      decoded.ioctl.escape->subcommand == nvidia::Subcommand::kClass &&
      policy::Runs(layers, needs)) {
    return -protocol::kAsksForSealed;  // see nvidia::kExtraClass
  }
  const bool withheld = IsWithheld(layers, decoded.ioctl);
  const bool has_foreign_pids =
      decoded.ioctl.Is(nvidia::Subcommand::kControl, nvidia::kControlsWithPids) &&
      !SharesPids(call.notification.thread);
  const MayBlock in_driver;
  GpuHelpers& helpers = call.session->gpu_helpers();
  absl::StatusOr<std::unique_ptr<GpuHelper>> helper = nullptr;
  if (!withheld && policy::Runs(layers, needs))
    helper = has_foreign_pids ? GpuHelper::Start() : helpers.Take(call.notification.thread);
  if (!helper.ok()) needs.Add(policy::Violation{EIO, std::string(helper.status().message())});
  const policy::Verdict verdict = policy::Judge(layers, needs);
  recorder.Record(call, std::move(needs), verdict,
                  [&] { return Describe(decoded.ioctl, call.fd); });
  if (!verdict.runs() || withheld) return AsGpuAnswer(verdict, withheld);

  // This helper is not kept, as a later call could read the pids that stay in its memory.
  if (has_foreign_pids) return TryForStatus(call, **helper, *std::move(files), decoded);
  const nvidia::Escape& escape = *decoded.ioctl.escape;
  const Result result = (*helper)->Ioctl(
      *std::move(files), nvidia::EscapeRequest(escape.number, escape.size), decoded.bytes);
  std::ranges::copy(decoded.bytes, call.mailbox().response.begin());
  // An extra control might have pinned the helper's memory, in which a GPU could rewrite the next
  // call.
  if (decoded.ioctl.row != nullptr) helpers.Keep(*std::move(helper));
  return result;
}

void SealGpuIoctl(const Call& call, uint32_t request, const policy::Layers& layers, unsigned driver,
                  const Recorder& recorder) {
  SlotState& slot = call.session->slot(call.slot);
  MutexLock lock(slot.mutex);
  if (!slot.TakeIfLatest(call.notification)) return;
  const DecodedGpuCopy decoded = DecodeGpuCopy(call.mailbox(), request, driver);
  policy::Needs needs = GpuSealedNeeds(layers, decoded, call.operand, call.slot);
  if (policy::Runs(layers, needs)) needs.Append(WindowNeeds(call, slot));
  const policy::Verdict verdict = policy::Judge(layers, needs);
  const Result answer = AsGpuAnswer(verdict, IsWithheld(layers, decoded.ioctl));
  if (answer == 0) {
    slot.reader = call.notification;
    std::ranges::copy(decoded.bytes, call.session->window().Sealed(call.slot).begin());
  }
  recorder.Record(call, std::move(needs), verdict,
                  [&] { return Describe(decoded.ioctl, call.fd); });
  lock.unlock();
  call.ContinueUnless(answer);
}

}  // namespace rdmashim::broker
