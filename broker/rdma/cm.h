// rdma_cm commands, which all run in the broker.
#pragma once

#include <span>

#include "absl/container/flat_hash_set.h"
#include "base/keyed_mutex.h"
#include "base/mutex.h"
#include "broker/rdma/cm_answers.h"
#include "broker/rdma/cm_paths.h"
#include "broker/rdma/objects/cm_channel.h"
#include "broker/rdma/objects/connected_ids.h"
#include "broker/session/call.h"
#include "broker/session/sessions.h"
#include "broker/stages/needs.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

// What a whole sandbox knows of its rdma_cm ids, as their files can pass between its members.
struct CmIds {
  KeyedMutex<LockRank::kCmId> locks;
  // The kernel cannot be asked which ids have been given a type of service, or are for UD.
  Mutex<LockRank::kTypesOfService> tos_mutex;
  absl::flat_hash_set<uint32_t> with_tos ABSL_GUARDED_BY(tos_mutex);
  absl::flat_hash_set<uint32_t> for_datagrams ABSL_GUARDED_BY(tos_mutex);
  ConnectedIds connected;
  GivenCmAnswers answers;
};

// Thread-safe.
class CmService {
 public:
  CmService(NeedsContext context, Sessions& sessions, CmIds& ids, Recorder recorder)
      : context_(std::move(context)), sessions_(sessions), ids_(ids), recorder_(recorder) {}

  // Op::kCm.
  Result Run(const Call& call);
  // The same op from an observed member, which has run the command itself.
  Result Observe(const Call& call);

  // What a connection needs as it stands, for judging it by a changed policy.
  [[nodiscard]] policy::Needs NeedsOf(const ConnectedId& id);

 private:
  class Facts;

  // `event` is set to the one that a GET_EVENT has taken.
  Result Execute(const Call& call, const verbs::Request& request, CmChannel channel, CmPaths& paths,
                 std::optional<rdma_ucm_event_resp>& event);
  void GiveAnswers(const Call& call, const CmFile& file, const Facts& facts,
                   const rdma_ucm_event_resp& event);
  void SetPaths(CmPaths& paths, CmChannel channel, DecodedRequest& decoded);
  Result Send(const verbs::Request& request, CmChannel channel, std::span<std::byte> response,
              int other_fd);
  void NoteConnection(const Call& call, const verbs::Request& request, const Facts& facts,
                      const std::shared_ptr<CmFile>& file);
  void NoteId(const verbs::Request& request, verbs::Bytes response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(ids_.tos_mutex);
  bool JudgeEvent(const Call& call, const Facts& facts, const rdma_ucm_event_resp& event);
  void ExplainFailure(const Call& call, const verbs::Request& request, int error);
  void ExplainEvent(const Call& call, const Facts& facts, const rdma_ucm_event_resp& event);
  void VetEvent(const Call& call, CmChannel channel, std::span<std::byte> response);
  void NarrowRights(Session& session, std::span<std::byte> response) const;

  const NeedsContext context_;
  const uint32_t forbidden_access_ = context_.rules.ForbiddenAccess();
  Sessions& sessions_;
  CmIds& ids_;
  const Recorder recorder_;
  const EditLog edit_log_{context_.layers};
};

// Op::kAwaitEvent and Op::kEndWait.
void AwaitCmEvent(const Call& call);
void EndCmWait(const Call& call);

}  // namespace rdmashim::broker
