#include "broker/nvidia/export.h"

#include "absl/strings/str_format.h"
#include "base/files.h"
#include "broker/nvidia/gpu_needs.h"
#include "broker/session/passed_fds.h"
#include "dmabuf/abi.h"
#include "dmabuf/export.h"
#include "nvidia/escapes.h"
#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

// The result is the driver's status, or minus an errno.
Executed ExportToCaller(const Call& call, const nvidia::Escape& escape,
                        const dmabuf::ExportFiles& files, std::span<std::byte> argument) {
  const dmabuf::Exported exported = dmabuf::Export(escape, files, argument);
  if (!exported.refusal.empty())
    return {exported.status, policy::Violation{EACCES, exported.refusal}};
  if (!exported.dmabuf) return {exported.status};
  const Result fd = call.listener->AddFd(call.notification.id, exported.dmabuf.get(), true);
  // A stop has abandoned the call. This has the shim pass its files and ask again.
  if (fd == -EINTR) return {-protocol::kUnknownFile};
  if (fd < 0) return {nvidia::kOperatingSystemError};
  verbs::Store(argument, static_cast<int32_t>(fd));
  return {0};
}

}  // namespace

Result ExportDmabuf(const Call& call, const policy::Layers& layers, const grant::GpuGrant& gpus,
                    const Recorder& recorder) {
  const UniqueFd socket = TakeFdSocket(call);
  const dmabuf::ExportFiles files = {ReceivePassedFd(socket), ReceivePassedFd(socket),
                                     ReceivePassedFd(socket)};
  const nvidia::Escape* escape = nvidia::FindEscape(static_cast<uint32_t>(call.operand));
  if (escape == nullptr || escape->subcommand != nvidia::Subcommand::kExport) return -EINVAL;
  if (!files.gpu) return -protocol::kUnknownFile;

  // The one read of the program's bytes.
  protocol::Slot& mailbox = call.mailbox();
  std::vector<std::byte> argument(mailbox.request.begin(), mailbox.request.begin() + escape->size);
  const auto head = verbs::Load<dmabuf::ExportHead>(argument);
  policy::Needs needs = ExportNeeds(layers, gpus.Find(NodeNumber(files.gpu.get()).value_or(0)));
  const policy::Verdict verdict = policy::Judge(layers, needs);
  // A refusal imitates a driver that cannot export, or that is given a file of the wrong kind.
  const Result refusal = verdict.refused() && verdict.cause.key == policy::Key::kDmabuf
                             ? Result{nvidia::kNotSupported}
                             : Result{-EINVAL};
  const Executed done =
      verdict.runs() ? ExportToCaller(call, *escape, files, argument) : Executed{refusal};
  const auto describe = [&] {
    return Description{escape->name,
                       {{"fd", head.fd},
                        {"hClient", absl::StrFormat("%#x", head.hClient)},
                        {"totalObjects", head.totalObjects},
                        {"totalSize", head.totalSize}}};
  };
  recorder.Record(call, std::move(needs), verdict, describe, done.violation);

  if (done.result < 0) return done.result;
  verbs::Store(std::span(argument).subspan(escape->status_offset),
               static_cast<uint32_t>(done.result));
  std::ranges::copy(argument, mailbox.response.begin());
  return 0;
}

}  // namespace rdmashim::broker
