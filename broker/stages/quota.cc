#include "broker/stages/quota.h"

#include <algorithm>

namespace rdmashim::broker {

bool Quota::Counts(const verbs::Request& request) const {
  return ledger_.Counts(Cost(request)) && !verbs::IsDmabufProbe(request);
}

policy::Needs Quota::Charge(const verbs::Request& request, Notification call) const {
  policy::Needs needs;
  if (!Counts(request)) return needs;
  const Cost cost(request);
  // A process that has just died counts until the event loop sees its death. Without EndExited, its
  // successor could be refused for objects that nobody has.
  if (exact_) sessions_.EndExited();
  const uint64_t ended = sessions_.ended();
  std::vector<policy::Need> levels = ledger_.Charge(cost, call, layers_, exact_);
  if (std::ranges::any_of(levels, [&](const auto& need) { return layers_.Refuses(need); })) {
    sessions_.EndExited();
    if (sessions_.ended() != ended) levels = ledger_.Charge(cost, call, layers_, exact_);
  }
  for (const policy::Need& need : levels) needs.Add(need);
  return needs;
}

}  // namespace rdmashim::broker
