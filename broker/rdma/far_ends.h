// Finds and holds the far ends of a connected QP.
#pragma once

#include "broker/rdma/objects/qp.h"
#include "broker/stages/needs.h"

namespace rdmashim::broker {

// Whether the QP should have `far_ends` under this context.
bool NeedsFarEnds(const NeedsContext& context, const Qp& qp);

struct FoundFarEnds {
  std::shared_ptr<const FarEnds> far_ends;
  policy::Needs needs;            // what stands in the way, apart from the rules
  bool lacks_hold = false;        // as the rules were expected to refuse it
  std::vector<Holds::Hold> uses;  // keep these until the QP is in its table; see Holds::Use
};

enum class FarEndsUse : uint8_t { kHold, kOnlyLook };
// `vouched_number` is the QP's own, if firmware has given it.
FoundFarEnds FindFarEnds(const NeedsContext& context, const Qp& qp, const host::RdmaDevice& device,
                         std::optional<uint32_t> vouched_number, FarEndsUse use,
                         const Peers::InContext& in_context = {});

}  // namespace rdmashim::broker
