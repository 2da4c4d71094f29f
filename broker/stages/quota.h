// The needs under the limits. Unlike the others, finding them has an effect: the ledger is charged
// in the same step, or two commands could both be given the last object. So they are found last.
#pragma once

#include "broker/rdma/ledger/ledger.h"
#include "broker/session/sessions.h"
#include "policy/verdict.h"

namespace rdmashim::broker {

class Quota {
 public:
  // With `exact`, the levels are kept, and so must be more than bounds. With `awaits_exits`, they
  // must not even count a process that has only just died. That costs a look at each process.
  Quota(const policy::Layers& layers, Ledger& ledger, Sessions& sessions, bool exact,
        bool awaits_exits = false)
      : layers_(layers),
        ledger_(ledger),
        sessions_(sessions),
        exact_(exact),
        awaits_exits_(awaits_exits),
        counts_devx_(CountsDevx(layers)) {
    ledger.NoteLimits(layers);
  }

  [[nodiscard]] Cost CostOf(const verbs::Request& request) const {
    return Cost::Of(request, counts_devx_);
  }

  // The levels that it would reach. See Ledger::Charge.
  [[nodiscard]] policy::Needs Charge(const Cost& cost, Notification call) const;

  // Whether a command in the caller that has been charged is worth a trip as it ends. Otherwise its
  // charge is in flight until its thread next calls, and a recount meanwhile may come out too high.
  [[nodiscard]] bool MustHearOfEnd(const Cost& cost) const {
    return exact_ || cost.object == verbs::Resource::kContext || cost.replaces ||
           cost.umem_bytes != 0 || ledger_.Limits(cost.object) ||
           (cost.region && ledger_.Limits(verbs::Resource::kPinnedBytes));
  }

 private:
  static bool CountsDevx(const policy::Layers& layers);

  const policy::Layers layers_;
  Ledger& ledger_;
  Sessions& sessions_;
  bool exact_;
  bool awaits_exits_;
  bool counts_devx_;
};

}  // namespace rdmashim::broker
