#include "broker/serve/gpu_strict.h"

#include <bit>

#include "base/files.h"
#include "base/may_block.h"
#include "broker/core/caller_namespaces.h"
#include "broker/core/passed_fds.h"
#include "broker/serve/window_needs.h"
#include "broker/stages/gpu_needs.h"
#include "nvidia/strict_table.h"
#include "protocol/call.h"
#include "protocol/gpu_helper.h"

namespace rdmashim::broker {
namespace {

// The caller's files, held for one call.
struct LentFiles {
  UniqueFd device;
  UniqueFd parameter;
};

// Empty unless it is one of the sandbox's NVIDIA nodes.
UniqueFd OnlyIfGranted(UniqueFd file, const grant::GpuGrant& gpus) {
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

}  // namespace

Result RunGpuCopy(const Call& call, const policy::Layers& layers, const grant::GpuGrant& gpus,
                  const Recorder& recorder) {
  const auto asked = std::bit_cast<protocol::GpuCopy>(call.operand);
  std::optional<LentFiles> files = Borrow(call, asked.parameter_fd);
  if (!files) return -protocol::kUnknownFile;
  if (!gpus.reachable() || !ServesEscapes(files->device)) return -ENOTTY;
  // Whatever the policy is now, as the program chooses this op.
  if (!gpus.ties_clients_to_files())
    return recorder.Refuse(call, {EACCES, grant::kStrictNeedsClientCheck}, {"ioctl"});
  if (files->parameter) files->parameter = OnlyIfGranted(std::move(files->parameter), gpus);

  DecodedGpuCopy decoded = DecodeGpuCopy(call.mailbox(), asked.request, gpus.driver());
  policy::Needs needs = GpuCopyNeeds(layers, decoded);
  if (decoded.ioctl.Is(nvidia::Subcommand::kControl, nvidia::kControlsWithPids) &&
      !SharesPids(call.notification.thread)) {
    needs.Add(policy::Violation{kSubcommandError,
                                "under gpu.strict it would show pids from outside this process's "
                                "namespace; list the GPU's processes from the host"});
  }
  const policy::Verdict verdict = policy::Judge(layers, needs);
  recorder.Record(call, std::move(needs), verdict,
                  [&] { return Describe(decoded.ioctl, call.fd); });
  if (!verdict.runs()) return AsGpuRefusal(verdict);

  const nvidia::Escape& escape = *decoded.ioctl.escape;
  const MayBlock in_driver;
  const Result result = call.session->gpu_helpers().Ioctl(
      files->device.get(), nvidia::EscapeRequest(escape.number, escape.size), decoded.bytes,
      files->parameter.get());
  std::ranges::copy(decoded.bytes, call.mailbox().response.begin());
  return result;
}

void SealGpuIoctl(const Call& call, uint32_t request, const policy::Layers& layers, unsigned driver,
                  const Recorder& recorder) {
  SlotState& slot = call.session->slot(call.slot);
  std::unique_lock lock(slot.mutex);
  if (!slot.TakeIfLatest(call.notification)) return;
  const DecodedGpuCopy decoded = DecodeGpuCopy(call.mailbox(), request, driver);
  policy::Needs needs = GpuSealedNeeds(layers, decoded, call.operand, call.slot);
  if (policy::Runs(layers, needs)) needs.Append(WindowNeeds(call, slot));
  const policy::Verdict verdict = policy::Judge(layers, needs);
  if (verdict.runs()) {
    slot.reader = call.notification;
    std::ranges::copy(decoded.bytes, call.session->window().Sealed(call.slot).begin());
  }
  recorder.Record(call, std::move(needs), verdict,
                  [&] { return Describe(decoded.ioctl, call.fd); });
  lock.unlock();
  call.ContinueUnless(AsGpuRefusal(verdict));
}

}  // namespace rdmashim::broker
