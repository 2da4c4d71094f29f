// uverbs commands, in the caller and in the broker.
#pragma once

#include "broker/core/call.h"
#include "broker/ledger/ledger.h"
#include "broker/stages/decode.h"
#include "broker/stages/needs.h"
#include "broker/stages/quota.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

class VerbsService {
 public:
  VerbsService(NeedsContext context, Quota quota, Ledger& ledger, Recorder recorder)
      : context_(context), quota_(std::move(quota)), ledger_(ledger), recorder_(recorder) {}

  // Op::kSealed. Vets the request, writes it to the window, and lets the caller's ioctl go on.
  void Seal(const Call& call) const;

  // Op::kPassMaps.
  [[nodiscard]] Result ReceiveMaps(const Call& call) const;
  // Op::kDone.
  void FinishSealed(const Call& call) const;

  // Op::kVerbs.
  [[nodiscard]] Result Run(const Call& call) const;

 private:
  [[nodiscard]] policy::Needs NeedsToSeal(const Call& call, const DecodedRequest& decoded,
                                          const VerbsFile* file, const SlotState& slot) const;
  [[nodiscard]] policy::Needs NeedsToRun(const Call& call, const DecodedRequest& decoded,
                                         const VerbsFile& file, UniqueFd& cgroup) const;
  void WriteToWindow(const Call& call, const verbs::Request& request, SlotState& slot) const;
  [[nodiscard]] Result Execute(const Call& call, const verbs::Request& request,
                               const VerbsFile& file, const UniqueFd& cgroup) const;

  const NeedsContext context_;
  const Quota quota_;
  Ledger& ledger_;
  const Recorder recorder_;
};

}  // namespace rdmashim::broker
