#include "broker/serve/verbs.h"

#include <linux/capability.h>

#include <algorithm>

#include "base/credentials.h"
#include "broker/stages/answers.h"
#include "broker/stages/path_needs.h"
#include "broker/stages/vetting.h"
#include "protocol/call.h"
#include "verbs/layout.h"

namespace rdmashim::broker {
namespace {

using verbs::Request;
using verbs::Role;

constexpr const char* kWrongRoute =
    "it came by the wrong route; use the librdmashim.so of this rdmashim";

// Returns whether the ledger has a grant in flight for it.
bool Charge(Vetting& vetting, Notification notification) {
  Sandbox& sandbox = vetting.call().sandbox;
  const Cost cost(vetting.request());
  if (!sandbox.ledger.Counts(cost) || verbs::IsDmabufProbe(vetting.request())) return false;
  // A process may have just died, with its objects not yet let go.
  if (sandbox.config.sees_all()) sandbox.sessions.EndExited();
  const uint64_t ended = sandbox.sessions.ended();
  std::vector<policy::Need> levels = sandbox.ledger.Charge(cost, notification);
  const policy::Policy& policy = sandbox.config.policy;
  if (policy.enforce() &&
      !std::ranges::all_of(levels, [&](const auto& need) { return policy.Allows(need); })) {
    sandbox.sessions.EndExited();
    if (sandbox.sessions.ended() != ended) levels = sandbox.ledger.Charge(cost, notification);
  }
  for (const policy::Need& need : levels) vetting.Require(need);
  return !vetting.refused();
}

// Returns 0 once the request stands in the window. Needs the slot's mutex.
Result Seal(Vetting& vetting, SlotState& slot) {
  const Call& call = vetting.call();
  const Request& request = vetting.request();
  const uintptr_t boundary = protocol::TailAddress(call.slot);
  if (request.command->executor != verbs::Executor::kCaller ||
      call.operand != boundary - verbs::HeaderToBoundary(request)) {
    return vetting.Reject(EACCES, kWrongRoute);
  }
  if (verbs::HeadBytes(request) > protocol::kSealedBytes) return -E2BIG;

  const Window& window = call.session->window();
  const absl::Status mapped = window.CheckMapped(call.notification.thread, call.slot);
  // This shows that those were the caller's maps, and that its earlier calls are over.
  if (!call.listener->IsPending(call.notification.id)) {
    vetting.Silence();
    return -EINTR;
  }
  if (!mapped.ok()) return vetting.Reject(EACCES, std::string(mapped.message()));
  if (slot.reader != 0 && slot.reader != call.notification.thread && !IsGone(slot.reader)) {
    return vetting.Reject(EBUSY, "another thread may still be using its slot");
  }
  if (Charge(vetting, call.notification)) call.mailbox().wants_done = true;
  if (vetting.refused()) return vetting.refusal();

  slot.reader = call.notification.thread;
  verbs::WriteHead(request, window.Sealed(call.slot), boundary);
  return 0;
}

Result Run(Vetting& vetting, const VerbsFile& file) {
  const Call& call = vetting.call();
  const Request& request = vetting.request();
  if (request.header.driver_id != file.vendor().driver) return -EINVAL;
  if (verbs::IsSharedDoorbell(request)) {
    call.session->doorbell_thread().Start();
  } else if (request.command->executor != verbs::Executor::kBroker) {
    return vetting.Reject(EACCES, kWrongRoute);
  }
  if ((request.Number(Role::kQkey).value_or(0) & verbs::kControlledQkey) != 0 &&
      WouldLend(CAP_NET_RAW, call.notification.thread)) {
    return -EPERM;
  }
  protocol::Slot& mailbox = call.mailbox();
  // Private until it has been edited.
  std::vector<std::byte> outputs(verbs::OutputBytes(request));
  if (outputs.size() > mailbox.response.size()) return -E2BIG;

  RequirePaths(vetting, file.device());
  // Under this worker's name, because a signal can make the caller seem to have moved on.
  const Notification own = {gettid(), call.notification.id};
  const bool charged = !vetting.refused() && Charge(vetting, own);
  if (vetting.refused()) return vetting.refusal();

  call.session->doorbell_thread().Flush();
  Ledger& ledger = call.sandbox.ledger;
  uint32_t written = 0;
  Result result = ledger.Refund(request.command->destroys, file.uverbs(),
                                request.Number(Role::kHandle).value_or(0),
                                [&] { return file.uverbs().Run(request, outputs, written); });
  if (charged) ledger.End(own);
  if (charged && result != 0) ledger.MarkStale();
  if (result == 0) result = EditAnswer(call.sandbox.config.policy, request, outputs);
  if (result == -ENODATA) return result;
  std::ranges::copy(outputs, mailbox.response.begin());
  mailbox.written_outputs = written;
  return result;
}

}  // namespace

void SealVerbs(const Call& call) {
  call.session->doorbell_thread().Flush();
  SlotState& slot = call.session->slot(call.slot);
  std::unique_lock lock(slot.mutex);
  // A call that a signal has superseded must not speak into its successor's mailbox.
  if (!call.listener->IsPending(call.notification.id)) return;
  // For the record only: the fd may yet be swapped for another of the sandbox's.
  std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
  const Result refusal =
      Vetting::OfRequest(call, verbs::DecodeVerbs, file ? &file->device() : nullptr,
                         [&](Vetting& vetting) { return Seal(vetting, slot); });
  file.reset();  // before the answer, or the context could outlive the close that follows
  call.mailbox().refused = refusal != 0;
  lock.unlock();
  call.ContinueUnless(refusal);
}

void FinishSealed(const Call& call) {
  SlotState& slot = call.session->slot(call.slot);
  {
    const std::lock_guard lock(slot.mutex);
    if (slot.reader == call.notification.thread && call.listener->IsPending(call.notification.id)) {
      slot.reader = 0;
    }
  }
  if (call.operand != 0) call.sandbox.ledger.MarkStale();
  call.Reply(0);
}

Result RunVerbs(const Call& call) {
  const std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
  if (file == nullptr) return -protocol::kUnknownFile;
  return Vetting::OfRequest(call, verbs::DecodeVerbs, &file->device(),
                            [&](Vetting& vetting) { return Run(vetting, *file); });
}

}  // namespace rdmashim::broker
