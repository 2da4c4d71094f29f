#include "policy/ceiling.h"

#include <algorithm>

namespace rdmashim::policy {

// Lists do not intersect simply: "self" may lie inside a prefix, and a glob may match an address.
// So Policy::Allows asks the ceiling too, and only what is read directly is worked out here.
void Narrow(Policy& policy, Policy ceiling) {
  // A job cannot send the site's records elsewhere.
  if (!ceiling.audit_file.empty()) policy.audit_file = ceiling.audit_file;
  policy.audit_all |= ceiling.audit_all;
  // One that is only being tried must refuse nothing. `check --against` judges it from the log.
  if (!ceiling.enforce && policy.enforce) return;
  policy.enforce |= ceiling.enforce;
  policy.accepted &= ceiling.accepted;
  std::erase_if(policy.accepted_drivers,
                [&](const auto& one) { return !ceiling.AcceptsDriver(one); });

  Rules& rules = policy.rules;
  rules.qp_types &= ceiling.rules.qp_types;
  rules.remote_access &= ceiling.rules.remote_access;
  for (bool Rules::*on : {&Rules::rdma_cm, &Rules::devx, &Rules::flow_steering, &Rules::dmabuf}) {
    rules.*on &= ceiling.rules.*on;
  }
  policy.gpu.capabilities &= ceiling.gpu.capabilities;
  policy.gpu.names_dmabuf |= !ceiling.rules.dmabuf;
  for (bool GpuRules::*on : {&GpuRules::peermem, &GpuRules::storage, &GpuRules::gdrcopy}) {
    policy.gpu.*on &= ceiling.gpu.*on;
  }
  for (size_t i = 0; i < policy.limits.size(); ++i) {
    if (ceiling.limits[i]) {
      policy.limits[i] = std::min(*ceiling.limits[i], policy.limits[i].value_or(UINT64_MAX));
    }
  }
  for (const auto& [rule, theirs] : ceiling.listed) {
    const auto [ours, fresh] = policy.listed.try_emplace(rule, theirs);
    if (!fresh && rule == Rule::kSources) ours->second.addresses.Intersect(theirs.addresses);
  }

  policy.ceiling = std::make_shared<const Policy>(std::move(ceiling));
}

}  // namespace rdmashim::policy
