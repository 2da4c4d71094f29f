#include "policy/ceiling.h"

#include "policy/types.h"

namespace rdmashim::policy {

void Narrow(Policy& policy, Policy ceiling) {
  // A ceiling that is only being tried must refuse nothing. `check --against` judges it from the
  // log.
  const bool binds = ceiling.enforce() || !policy.enforce();
  for (const KeyRow& row : kKeys) {
    Value& ours = policy[row.key];
    const Value& theirs = ceiling[row.key];
    if (theirs.unbounded) continue;
    switch (row.combine) {
      case Combine::kJobValue:
        break;
      case Combine::kInherit:
      case Combine::kIntersect:
        if (binds && ours.unbounded) {
          ours = theirs;
        } else if (binds && row.combine == Combine::kIntersect) {
          TypeOf(row.key).intersect(ours, theirs);
        }
        break;
      case Combine::kOnIfEither:
        ours.number |= theirs.number;
        break;
      case Combine::kCeilingValue:
        ours = theirs;
        break;
    }
  }
  if (binds) policy.ceiling = std::make_shared<const Policy>(std::move(ceiling));
}

}  // namespace rdmashim::policy
