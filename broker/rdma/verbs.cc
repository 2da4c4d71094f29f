#include "broker/rdma/verbs.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/cgroups.h"
#include "base/files.h"
#include "base/may_block.h"
#include "base/path.h"
#include "broker/rdma/answers.h"
#include "broker/rdma/faults.h"
#include "broker/rdma/path_needs.h"
#include "broker/rdma/request_needs.h"
#include "broker/rdma/shown_gids.h"
#include "broker/session/passed_fds.h"
#include "broker/stages/window_needs.h"
#include "protocol/call.h"
#include "verbs/layout.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {
namespace {

// The lines of rdma.max read "mlx5_0 hca_handle=2 hca_object=max".
bool LimitsObjects(const std::string& folder) {
  constexpr std::string_view kField = "hca_object=";
  const std::string text = ReadWholeFile(folder + "/rdma.max").value_or("");
  for (size_t at = 0; (at = text.find(kField, at)) != std::string::npos;) {
    at += kField.size();
    if (absl::ascii_isdigit(text[at])) return true;
  }
  return false;
}

// The kernel charges a new object to the rdma cgroup of the thread that makes it, and what the
// broker makes for a caller must not escape the caller's limit. Returns the thread's rdma cgroup if
// a limit applies there that does not apply to the broker, and otherwise nothing.
std::string RdmaCgroupToJoin(pid_t thread) {
  const std::string ours = CgroupOf(getpid(), "rdma");
  std::string theirs = CgroupOf(thread, "rdma");
  for (std::string folder = theirs; !IsWithin(ours, folder) && !folder.empty();
       folder = ParentOf(folder)) {
    if (LimitsObjects(folder)) return theirs;
  }
  return "";
}

using policy::Needs;
using policy::Verdict;
using verbs::Request;
using verbs::Role;

// Opens the cgroup.procs of the cgroup that the request's new object must be charged to, if any.
Needs CgroupNeeds(const Call& call, const Request& request, UniqueFd& cgroup) {
  Needs needs;
  if (request.command->creates == verbs::Resource::kNone && !request.Is(verbs::vendor::kDevxCreate))
    return needs;
  const std::string folder = RdmaCgroupToJoin(call.notification.thread);
  if (!folder.empty())
    cgroup = UniqueFd(open((folder + "/cgroup.procs").c_str(), O_WRONLY | O_CLOEXEC));
  if (!call.listener->IsPending(call.notification.id)) {  // the thread may have gone
    needs.Silence();
    needs.Fail(-EINTR);
  } else if (!folder.empty() && !cgroup) {
    needs.Add(policy::Violation{EAGAIN,
                                "the broker may not join the process's cgroup, whose rdma.max "
                                "would not hold; start the sandbox inside that cgroup"});
  }
  return needs;
}

// A command that runs in the broker is charged under the worker's thread id. Under the caller's, a
// signal that made it repeat its call would end the charge while the command still ran, and a
// recount could then miss the new object.
Notification AsWorker(const Call& call) {
  static thread_local const pid_t worker = gettid();
  return {worker, call.notification.id};
}

}  // namespace

bool VerbsService::RightsWereProposed(Session& session, const DecodedRequest& decoded) const {
  // Only modify_qp has a Q_Key.
  if (decoded.error || decoded.request.FindParam(Role::kQkey) == nullptr) return false;
  const uint64_t access = decoded.request.Number(Role::kAccess).value_or(0);
  // A proposal may date from a looser policy.
  return session.IsProposedAccess(access) &&
         (!context_.has_changed || (access & context_.rules.ForbiddenAccess()) == 0);
}

// A file has the verdict of the policy that it was opened under. The result may be put in `room`.
const grant::GrantedDevice& VerbsService::DeviceOf(
    const VerbsFile& file, const DecodedRequest& decoded,
    std::optional<grant::GrantedDevice>& room) const {
  if (!context_.has_changed) return file.device();
  room = context_.grant.Judge(file.device());
  // A program may still give back what it has on a device that it has lost.
  if (!decoded.error && decoded.request.command->is_destroy) {
    room->refused_by = 0;
  }
  return *room;
}

// Returns the type of QP that the request needs, if any.
uint32_t VerbsService::NoteGiven(const Request& request, const Needs& needs) const {
  uint32_t type = 0;
  for (const policy::Need& need : needs.list()) {
    // A firmware command has its effect, whatever it was sent for.
    if (!need.probe || request.FindParam(Role::kInbox) != nullptr) given_.Note(need);
    if (need.key == policy::Key::kQpTypes) type = static_cast<uint32_t>(need.value);
  }
  if (request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_OPEN_QP))) given_.opened_qp = true;
  if (request.Is(verbs::vendor::kDevxCreate) &&
      verbs::Inbox::Of(request)->opcode == verbs::kCreateDct)
    given_.made_dct = true;
  return type;
}

void VerbsService::SetAndRecordPaths(const Call& call, const VerbsFile* file,
                                     DecodedRequest& decoded, PathEdits& edits) const {
  if (!context_.sets_paths || decoded.error) return;
  const char* const command = decoded.request.command->name.c_str();
  SetPaths(context_, call, file, decoded, edits);
  edit_log_.Record(call, command, file == nullptr ? "" : file->device().name, edits);
}

void VerbsService::Seal(const Call& call) const {
  call.session->doorbell_thread().Flush();
  SlotState& slot = call.session->slot(call.slot);
  MutexLock lock(slot.mutex);
  if (!slot.TakeIfLatest(call.notification)) return;
  call.session->TakeNewQp(slot, tables_);
  // No verdict rests on this file, as the fd may yet be swapped for another of the sandbox's.
  std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;

  DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeVerbs);
  PathEdits edits(context_);
  SetAndRecordPaths(call, nullptr, decoded, edits);
  std::optional<grant::GrantedDevice> room;
  Cost cost = decoded.error ? Cost{} : quota_.CostOf(decoded.request);
  cost.process = call.session->process();
  cost.is_end_told = quota_.MustHearOfEnd(cost);
  Needs needs = edits.needs.failure() != 0
                    ? std::move(edits.needs)
                    : NeedsToSeal(call, decoded, cost,
                                  file ? &DeviceOf(*file, decoded, room) : nullptr, slot);
  const Verdict verdict = policy::Judge(context_.layers, needs);
  const bool probe = ExpectInCaller(call, decoded, verdict.runs(), file, needs, slot);
  if (verdict.runs()) WriteToWindow(call, decoded.request, cost, slot);
  const Verdict recorded = probe ? policy::Judge(context_.layers, needs) : verdict;
  recorder_.Record(call, std::move(needs), recorded, [&] { return Describe(decoded); });

  file.reset();  // before the answer, or the context could outlive the close that follows
  call.mailbox().refused = !verdict.runs();
  lock.unlock();
  call.ContinueUnless(verdict.error);
}

// Returns whether the command is libfabric's probe, and then marks its needs so.
bool VerbsService::ExpectInCaller(const Call& call, const DecodedRequest& decoded, bool runs,
                                  const std::shared_ptr<VerbsFile>& file, Needs& needs,
                                  SlotState& slot) const {
  const uint32_t type = runs ? NoteGiven(decoded.request, needs) : 0;
  const bool probe = !decoded.error && call.session->qp_probe().Includes(decoded.request);
  if (probe) {
    needs.MarkProbes(policy::Key::kQpTypes);
    needs.MarkProbes(policy::Key::kDevices);
  }
  slot.when_done = nullptr;
  if (runs && decoded.request.command->creates == verbs::Resource::kQp)
    call.session->ExpectNewQp(slot, file, type, probe);
  if (runs && file) PlanDone(call, decoded.request, file, slot);
  return probe;
}

Needs VerbsService::NeedsToSeal(const Call& call, const DecodedRequest& decoded, const Cost& cost,
                                const grant::GrantedDevice* device, SlotState& slot) const {
  const Request& request = decoded.request;
  Needs needs =
      RequestNeeds(context_.rules, decoded, device, RightsWereProposed(*call.session, decoded));
  // The kernel would run it on whatever fd the process has been sent.
  if (device == nullptr && context_.grant.HidesAll()) needs.Add(HasNoDevice());
  context_.Collect(
      needs, [&] { return SealedRouteNeeds(request, call.operand, call.slot); },
      [&] {
        slot.mutex.AssertHeld();
        return WindowNeeds(call, slot);
      },
      [&] { return quota_.Charge(cost, call.notification); });
  return needs;
}

void VerbsService::PlanDone(const Call& call, const Request& request,
                            const std::shared_ptr<VerbsFile>& file, SlotState& slot) const {
  using enum verbs::Resource;
  if (request.command->creates == kContext) file->port_events().AwaitProgramsFile(true);
  if (request.Is(verbs::MethodKey(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC)))
    file->port_events().AwaitProgramsFile(false);
  Ledger& ledger = ledger_;
  const std::weak_ptr<VerbsFile> weak = file;
  if (request.command->destroys == kMr) {
    const auto handle = static_cast<uint32_t>(request.Number(Role::kHandle).value_or(0));
    call.mailbox().wants_done =
        ledger.ExpectRelease(file->uverbs(), handle, call.session->process(), call.notification);
    slot.when_done = [&ledger, queries = ledger.region_queries()](
                         const Session& /*session*/, protocol::Slot& mailbox, bool failed) {
      mailbox.try_again = failed && ledger.HasQueriedRegionsSince(queries);
    };
  } else if (request.command->creates == kContext) {
    slot.when_done = [weak, peers = context_.peers, thread = call.notification.thread](
                         const Session& /*session*/, protocol::Slot& mailbox, bool failed) {
      const std::shared_ptr<VerbsFile> made = failed ? nullptr : weak.lock();
      if (!made) return;
      mailbox.context = made->uverbs().DescribeContext();
      peers->local_qps().NoteContexts(made->device(), thread);
    };
  } else if (request.command->creates == kQp && slot.new_qp.unused && context_.collects_all_needs) {
    slot.when_done = [weak, type = slot.new_qp.type](const Session& session,
                                                     protocol::Slot& /*mailbox*/, bool failed) {
      if (const std::shared_ptr<VerbsFile> tried = failed ? weak.lock() : nullptr)
        WithdrawFromLearning(*session.owner(), type, tried->device());
    };
  }
}

void VerbsService::WriteToWindow(const Call& call, const Request& request, const Cost& cost,
                                 SlotState& slot) const {
  if (ledger_.Counts(cost)) {
    if (cost.is_end_told) call.mailbox().wants_done = true;
  } else if (request.command->creates != verbs::Resource::kNone) {
    ledger_.NoteUncounted(request.command->creates, call.notification);
  }
  slot.reader = call.notification;
  verbs::WriteHead(request, call.session->window().Sealed(call.slot),
                   protocol::TailAddress(call.slot));
}

Result VerbsService::ReceiveMaps(const Call& call) const {
  UniqueFd maps = ReceivePassedFd(TakeFdSocket(call));
  if (!Window::IsMapsOfAThread(maps.get(), call.session->process())) {
    return recorder_.Refuse(call,
                            {EACCES,
                             "the broker cannot read this process's maps; keep it dumpable, or let "
                             "it start a thread and read /proc"},
                            {"request"});
  }
  SlotState& slot = call.session->slot(call.slot);
  const MutexLock lock(slot.mutex);
  std::swap(slot.maps, maps);
  return 0;
}

void VerbsService::ExplainFailure(const Call& call, const Request& request, const VerbsFile& file,
                                  int error) const {
  const MayBlock reading_ports;
  const bool is_in_broker = request.command->executor == verbs::Executor::kBroker;
  if (!is_in_broker && error != ENOMEM) return;
  recorder_.Explain(call, tables_.history(), is_in_broker ? request.command->name.c_str() : "",
                    file.device().name,
                    is_in_broker ? FaultOfCommand(context_, file.device(), request, error)
                                 : FaultOfMemory(call.notification.thread, file.vendor(), request));
}

void VerbsService::NoteGidQuery(const Call& call, const Request& request, const VerbsFile& file,
                                Result result) const {
  const auto [port, index] = verbs::SlotOfGidQuery(request);
  call.session->gid_queries().Note(index, [&]() -> std::optional<GidQueries::Empty> {
    auto fault = result == 0 ? std::nullopt : FaultOfGidQuery(context_, file.device(), port, index);
    if (!fault) return std::nullopt;
    return GidQueries::Empty{file.device().name, *std::move(fault)};
  });
}

void VerbsService::FinishSealed(const Call& call) const {
  NoteDone(call);
  if (call.operand == ENOMEM && !call.mailbox().refused) {
    const std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
    const DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeVerbs);
    if (file && !decoded.error) ExplainFailure(call, decoded.request, *file, ENOMEM);
  }
  call.Reply(0);
}

void VerbsService::NoteDone(const Call& call) const {
  SlotState& slot = call.session->slot(call.slot);
  {
    const MutexLock lock(slot.mutex);
    std::ignore = slot.TakeIfLatest(call.notification);
    if (slot.reader && call.notification.Follows(*slot.reader)) slot.reader.reset();
    if (const auto when_done = std::exchange(slot.when_done, nullptr))
      when_done(*call.session, call.mailbox(), call.operand != 0);
  }
  if (call.operand != 0) ledger_.MarkStale();
  ledger_.SettleUmems();
}

Result VerbsService::Run(const Call& call) const {
  const std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
  if (file == nullptr) return -protocol::kUnknownFile;

  DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeVerbs);
  if (call.is_polled() && AsksAboutCaller(decoded)) return -EINTR;
  // Even where no firmware sleeps, or the ranks' commands would all take turns on one core.
  const MayBlock in_driver;
  PathEdits edits(context_);
  SetAndRecordPaths(call, file.get(), decoded, edits);
  UniqueFd cgroup;
  std::optional<grant::GrantedDevice> room;
  QpUpdate update(decoded, RightsWereProposed(*call.session, decoded), *call.session, *file,
                  tables_);
  update.NoteAsked(edits.asked);
  const Cost cost = decoded.error ? Cost{} : quota_.CostOf(decoded.request);
  Needs needs =
      NeedsToRun(call, decoded, cost, *file, DeviceOf(*file, decoded, room), update, cgroup, edits);
  const Verdict verdict = policy::Judge(context_.layers, needs);
  if (verdict.runs() && decoded.request.MayHave(Role::kInbox))
    std::ignore = NoteGiven(decoded.request, needs);
  const Result result = verdict.runs()
                            ? Execute(call, decoded.request, cost, *file, update, cgroup, edits)
                            : verdict.error;
  recorder_.Record(call, std::move(needs), verdict, [&] { return Describe(decoded); });
  if (decoded.error || verdict.refused()) return result;
  if (decoded.request.Is(verbs::MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY))) {
    NoteGidQuery(call, decoded.request, *file, result);
    if (call.operand == protocol::kWantsGids && (result == 0 || result == -ENODATA))
      GiveGids(context_, call, *file, verbs::SlotOfGidQuery(decoded.request).first);
  } else if (edits.fault) {
    recorder_.Explain(call, tables_.history(), decoded.request.command->name.c_str(),
                      file->device().name, std::move(edits.fault));
  } else if (result < 0) {
    ExplainFailure(call, decoded.request, *file, static_cast<int>(-result));
  }
  return result;
}

Needs VerbsService::NeedsToRun(const Call& call, const DecodedRequest& decoded, const Cost& cost,
                               const VerbsFile& file, const grant::GrantedDevice& device,
                               QpUpdate& update, UniqueFd& cgroup, PathEdits& edits) const {
  const Request& request = decoded.request;
  Needs needs = RequestNeeds(context_.rules, decoded, &device, update.rights_were_proposed());
  NeedsContext context = context_;
  context.file = &file;
  const auto types_made = static_cast<uint32_t>(given_.Under(policy::Key::kQpTypes));
  context_.Collect(
      needs,
      [&] { return BrokerRouteNeeds(request, file.vendor().driver, call.notification.thread); },
      [&]() -> Needs&& { return std::move(edits.needs); },
      [&] { return NetworkNeeds(request, device, call.notification.thread); },
      [&] { return update.Connect(context, FarEndsUse::kHold); },
      [&] { return NeedsOfPaths(context, request, device, update); },
      [&] { return update.Needs(context_, types_made); },
      [&] { return CgroupNeeds(call, request, cgroup); },
      [&] { return quota_.Charge(cost, AsWorker(call)); });
  return needs;
}

Needs VerbsService::NeedsOfPaths(NeedsContext context, const Request& request,
                                 const grant::GrantedDevice& device, const QpUpdate& update) {
  if (update.far_ends()) context.far_ends = *update.far_ends();
  Needs needs = PathNeeds(context, request, device);
  needs.Append(FirmwareNeeds(context, request, device));
  update.CheckFarEnds(context, needs);
  return needs;
}

void VerbsService::CountDevxObject(const Request& request, const VerbsFile& file,
                                   std::span<std::byte> outputs, Notification charged) const {
  if (request.Is(verbs::vendor::kDevxDestroy)) {
    ledger_.RemoveDevxObject(file.uverbs(),
                             static_cast<uint32_t>(request.Number(Role::kHandle).value_or(0)));
  }
  if (!request.Is(verbs::vendor::kDevxCreate)) return;
  const verbs::Resource made = quota_.CostOf(request).object;
  if (made != verbs::Resource::kNone)
    ledger_.AddDevxObject(file.uverbs(), NewDevxHandle(request, outputs), made, charged);
}

// `result` is the kernel's, and what is returned the program's.
Result VerbsService::Answer(const Request& request, VerbsFile& file, Result result,
                            const PathEdits& edits, std::span<std::byte> outputs,
                            uint32_t& written) const {
  if (request.Is(verbs::MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)))
    return AnswerGidEntry(context_, file, request, result, outputs, written);
  if (result != 0) return result;
  if (request.Is(verbs::MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE)))
    return AnswerGidTable(context_, file, request, outputs);
  if (request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_QUERY_QP)) &&
      context_.layers.enforced().Restricts(policy::Key::kSetGid)) {
    const auto query =
        verbs::Load<ib_uverbs_query_qp>(request.FindAttribute(UVERBS_ATTR_CORE_IN)->bytes());
    const std::shared_ptr<QpTable> table = file.TableIn(tables_);
    const std::optional<Qp> qp = table ? table->Find(query.qp_handle) : std::nullopt;
    ShowGidIndexes(context_, file, qp && qp->asked ? qp->asked->gid_index : std::nullopt,
                   verbs::OutputOf(request, outputs, UVERBS_ATTR_CORE_OUT));
  }
  EditAnswer(context_, request, outputs, edits.hides_answer);
  return 0;
}

Result VerbsService::Execute(const Call& call, const Request& request, const Cost& cost,
                             VerbsFile& file, QpUpdate& update, const UniqueFd& cgroup,
                             const PathEdits& edits) const {
  if (verbs::IsSharedDoorbell(request)) call.session->doorbell_thread().Start();
  call.session->doorbell_thread().Flush();
  update.TakeLastLook(file.uverbs());

  // Keep the answer out of the mailbox, where the program could read it before it has been edited.
  std::vector<std::byte> outputs(verbs::OutputBytes(request));
  uint32_t written = 0;
  Result result = ledger_.Refund(
      request.command->destroys, file.uverbs(), request.Number(Role::kHandle).value_or(0),
      [&] { return file.uverbs().Run(request, outputs, written, cgroup.get()); });
  if (result == 0) {
    update.LockNewHandle(request, outputs);
    CountDevxObject(request, file, outputs, AsWorker(call));
    update.Commit(request, outputs, call.is_polled() ? call.polled_for : call.notification.thread);
  }
  if (ledger_.Counts(cost)) {
    ledger_.End(AsWorker(call));
    if (result != 0) ledger_.MarkStale();
  }
  result = Answer(request, file, result, edits, outputs, written);
  if (result == -ENODATA) return result;  // `outputs` may hold a GID that is hidden
  std::ranges::copy(outputs, call.mailbox().response.begin());
  call.mailbox().written_outputs = written;
  return result;
}

}  // namespace rdmashim::broker
