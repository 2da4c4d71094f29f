// uverbs commands, in the caller and in the broker.
#pragma once

#include "broker/rdma/ledger/given.h"
#include "broker/rdma/ledger/ledger.h"
#include "broker/rdma/qp_update.h"
#include "broker/rdma/set_paths.h"
#include "broker/session/call.h"
#include "broker/stages/decode.h"
#include "broker/stages/needs.h"
#include "broker/stages/quota.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

class VerbsService {
 public:
  VerbsService(NeedsContext context, Quota quota, Ledger& ledger, Given& given, QpTables& tables,
               Recorder recorder)
      : context_(std::move(context)),
        quota_(std::move(quota)),
        ledger_(ledger),
        given_(given),
        tables_(tables),
        recorder_(recorder) {}

  // Op::kSealed. Vets the request, writes it to the window, and lets the caller's ioctl go on.
  void Seal(const Call& call) const;

  // Op::kPassMaps.
  [[nodiscard]] Result ReceiveMaps(const Call& call) const;
  // Op::kDone.
  void FinishSealed(const Call& call) const;

  // Op::kVerbs.
  [[nodiscard]] Result Run(const Call& call) const;

  // Op::kVerbs and Op::kDone of an observed member, which runs the request itself between the two.
  [[nodiscard]] Result Observe(const Call& call) const;
  [[nodiscard]] Result FinishObserved(const Call& call) const;

 private:
  [[nodiscard]] policy::Needs NeedsToSeal(const Call& call, const DecodedRequest& decoded,
                                          const Cost& cost, const grant::GrantedDevice* device,
                                          SlotState& slot) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);
  [[nodiscard]] policy::Needs NeedsToRun(const Call& call, const DecodedRequest& decoded,
                                         const Cost& cost, const VerbsFile& file,
                                         const grant::GrantedDevice& device, QpUpdate& update,
                                         UniqueFd& cgroup, PathEdits& edits) const;
  [[nodiscard]] static policy::Needs NeedsOfPaths(NeedsContext context,
                                                  const verbs::Request& request,
                                                  const grant::GrantedDevice& device,
                                                  const QpUpdate& update);
  const grant::GrantedDevice& DeviceOf(const VerbsFile& file, const DecodedRequest& decoded,
                                       std::optional<grant::GrantedDevice>& room) const;
  [[nodiscard]] bool RightsWereProposed(Session& session, const DecodedRequest& decoded) const;
  [[nodiscard]] uint32_t NoteGiven(const verbs::Request& request, const policy::Needs& needs) const;
  void CountDevxObject(const verbs::Request& request, const VerbsFile& file,
                       std::span<std::byte> outputs, Notification charged) const;
  bool ExpectInCaller(const Call& call, const DecodedRequest& decoded, bool runs,
                      const std::shared_ptr<VerbsFile>& file, policy::Needs& needs,
                      SlotState& slot) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);
  void PlanDone(const Call& call, const verbs::Request& request,
                const std::shared_ptr<VerbsFile>& file, SlotState& slot) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);
  void NoteDone(const Call& call) const;
  void NoteGidQuery(const Call& call, const verbs::Request& request, const VerbsFile& file,
                    Result result) const;
  void ExplainFailure(const Call& call, const verbs::Request& request, const VerbsFile& file,
                      int error) const;
  void WriteToWindow(const Call& call, const verbs::Request& request, const Cost& cost,
                     SlotState& slot) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex);
  [[nodiscard]] Result Execute(const Call& call, const verbs::Request& request, const Cost& cost,
                               VerbsFile& file, QpUpdate& update, const UniqueFd& cgroup,
                               const PathEdits& edits) const;
  [[nodiscard]] Result Answer(const verbs::Request& request, VerbsFile& file, Result result,
                              const PathEdits& edits, std::span<std::byte> outputs,
                              uint32_t& written) const;
  // Before the command is recorded, as the line of a refusal matters more.
  void SetAndRecordPaths(const Call& call, const VerbsFile* file, DecodedRequest& decoded,
                         PathEdits& edits) const;

  const NeedsContext context_;
  const Quota quota_;
  Ledger& ledger_;
  Given& given_;
  QpTables& tables_;
  const Recorder recorder_;
  const EditLog edit_log_{context_.layers};
};

}  // namespace rdmashim::broker
