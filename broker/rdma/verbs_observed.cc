// The uverbs commands of an observed member. They have the needs that they would have if they were
// vetted, and keep the ledger and the QP tables in step, on the shim's word.
#include "base/may_block.h"
#include "broker/rdma/path_needs.h"
#include "broker/rdma/request_needs.h"
#include "broker/rdma/verbs.h"
#include "protocol/call.h"
#include "verbs/layout.h"

namespace rdmashim::broker {

// Before a command that would run in the caller, and before a destroy.
Result VerbsService::Observe(const Call& call) const {
  const std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
  if (file == nullptr) return -protocol::kUnknownFile;
  DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeObservedVerbs);
  const verbs::Request& request = decoded.request;
  if (!decoded.error && request.command->executor == verbs::Executor::kBroker) {
    // A QP leaves its table first, as the kernel fails a destroy while the broker samples it.
    if (!request.command->is_destroy) return 0;
    QpUpdate update(decoded, false, *call.session, *file, tables_);
    update.TakeLastLook(file->uverbs());
    update.Commit(request, {}, call.notification.thread);
    return 0;
  }
  PathEdits edits(context_);
  SetAndRecordPaths(call, nullptr, decoded, edits);
  std::optional<grant::GrantedDevice> room;
  policy::Needs needs =
      RequestNeeds(context_.rules, decoded, &DeviceOf(*file, decoded, room), false);
  if (!decoded.error) {
    Cost cost = quota_.CostOf(request);
    cost.process = call.session->process();
    SlotState& slot = call.session->slot(call.slot);
    const MutexLock lock(slot.mutex);
    call.session->TakeNewQp(slot, tables_);
    needs.Append(quota_.Charge(cost, call.notification));
    call.mailbox().wants_done = ledger_.Counts(cost);
    ExpectInCaller(call, decoded, true, file, needs, slot);
  }
  const policy::Verdict verdict = policy::Judge(context_.layers, needs);
  recorder_.Record(call, std::move(needs), verdict, [&] { return Describe(decoded); });
  return -decoded.error.error;
}

// After a command that Observe has asked to hear of, and after one that would run in the broker.
Result VerbsService::FinishObserved(const Call& call) const {
  const std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
  DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeObservedVerbs);
  const verbs::Request& request = decoded.request;
  if (file == nullptr || decoded.error) return 0;
  if (request.command->executor == verbs::Executor::kCaller) NoteDone(call);
  if (call.operand != 0) ExplainFailure(call, request, *file, static_cast<int>(call.operand));
  if (request.command->executor == verbs::Executor::kCaller || call.operand != 0 ||
      verbs::OutputBytes(request) > protocol::kResponseBytes)
    return 0;

  const MayBlock reading_ports;
  PathEdits edits(context_);  // no layer enforces, so these only say what would be changed
  SetAndRecordPaths(call, file.get(), decoded, edits);
  std::optional<grant::GrantedDevice> room;
  const grant::GrantedDevice& device = DeviceOf(*file, decoded, room);
  const bool proposed = RightsWereProposed(*call.session, decoded);
  policy::Needs needs = RequestNeeds(context_.rules, decoded, &device, proposed);
  needs.Append(NetworkNeeds(request, device, call.notification.thread));
  std::optional<QpUpdate> update;
  if (request.command->is_destroy) {
    needs.Append(FirmwareNeeds(context_, request, device));
  } else {
    update.emplace(decoded, proposed, *call.session, *file, tables_);
    needs.Append(update->Connect(context_, FarEndsUse::kOnlyLook));
    needs.Append(NeedsOfPaths(context_, request, device, *update));
  }
  needs.Append(quota_.Charge(quota_.CostOf(request), call.notification));

  const auto& response = call.mailbox().response;
  std::vector<std::byte> outputs(response.begin(), response.begin() + verbs::OutputBytes(request));
  std::ignore = ledger_.Refund(request.command->destroys, file->uverbs(),
                               request.Number(verbs::Role::kHandle).value_or(0), [] { return 0; });
  CountDevxObject(request, *file, outputs, call.notification);
  ledger_.End(call.notification);
  if (update) {
    update->LockNewHandle(request, outputs);
    update->Commit(request, outputs, call.notification.thread);
    update.reset();
  }
  const policy::Verdict verdict = policy::Judge(context_.layers, needs);
  recorder_.Record(call, std::move(needs), verdict, [&] { return Describe(decoded); });
  return 0;
}

}  // namespace rdmashim::broker
