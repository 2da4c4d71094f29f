#include "policy/implied.h"

#include <algorithm>

namespace rdmashim::policy {
namespace {

struct Implication {
  Key key;
  uint64_t value;
  bool (*undoes)(const KeyRow& rule);
};

bool IsPathRule(const KeyRow& rule) { return rule.syntax.path_rule; }

// The other keys of [rdma] switch features that only verbs has.
bool IsRuleOnAnyNic(const KeyRow& rule) {
  return rule.table().starts_with("rdma") && rule.syntax.type != Type::kSwitch &&
         rule.syntax.type != Type::kLevel && rule.syntax.type != Type::kGidChoice;
}

bool IsRuleOnAnyGpu(const KeyRow& rule) {
  return rule.key == Key::kGpuDevices || rule.key == Key::kGpuCapabilities ||
         rule.key == Key::kDmabuf || rule.key == Key::kPeermem;
}

// gpu.peermem withholds the control that lets any driver pin GPU memory by its address.
bool IsPeermem(const KeyRow& rule) { return rule.key == Key::kPeermem; }

bool IsRuleOnGpuRequests(const KeyRow& rule) {
  return rule.key == Key::kGpuCapabilities || IsPeermem(rule);
}

constexpr auto kImplications = std::to_array<Implication>({
    {Key::kQpTypes, *RowOf(Key::kQpTypes).default_value & ~kUnconnectedTypes, IsPathRule},
    {Key::kCxi, 0, IsRuleOnAnyNic},
    {Key::kHfi1, 0, IsRuleOnAnyNic},
    {Key::kKfd, 0, IsRuleOnAnyGpu},
    {Key::kDri, 0, IsRuleOnAnyGpu},
    {Key::kStorage, 0, IsPeermem},
    {Key::kGdrcopy, 0, IsPeermem},
    {Key::kGpuStrict, 1, IsRuleOnGpuRequests},
});

// Whether the file forbids something under this key that the default allows.
bool Narrows(const KeyRow& row, const Value& value) {
  if (!value.set_in_file || !row.default_value) return value.set_in_file;
  uint64_t allowed = 0;
  for (const Word& word : row.syntax.words) allowed |= word.value & *row.default_value;
  return (allowed & ~value.number) != 0;
}

}  // namespace

std::optional<Key> RuleUndoneBy(Key key, const Policy& policy) {
  const auto* implication = std::ranges::find(kImplications, key, &Implication::key);
  if (implication == kImplications.end()) return std::nullopt;
  const auto* rule = std::ranges::find_if(kKeys, [&](const KeyRow& row) {
    return implication->undoes(row) && Narrows(row, policy[row.key]);
  });
  return rule == kKeys.end() ? std::nullopt : std::optional(rule->key);
}

void ApplyImpliedDefaults(Policy& policy) {
  for (const Implication& implication : kImplications) {
    Value& value = policy[implication.key];
    // A setting takes effect in audit mode too, where nothing is meant to hold.
    const bool applies = policy.enforce() || RowOf(implication.key).IsRule();
    if (applies && !value.set_in_file && RuleUndoneBy(implication.key, policy))
      value.number = implication.value;
  }
  if (policy.observe()) policy[Key::kGpuStrict].number = 0;
}

}  // namespace rdmashim::policy
