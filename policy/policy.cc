#include "policy/policy.h"

#include "policy/types.h"

namespace rdmashim::policy {

Policy::Policy() {
  for (const KeyRow& row : kKeys) {
    (*this)[row.key] = {.unbounded = !row.default_value, .number = row.default_value.value_or(0)};
  }
}

Policy Policy::AllowingAll() {
  Policy policy;
  for (const KeyRow& row : kKeys) {
    if (row.syntax.type == Type::kWords) policy[row.key].number = UINT32_MAX;
    if (row.syntax.type == Type::kSwitch) policy[row.key].number = 1;
    if (row.syntax.type == Type::kHexNumbers) policy[row.key].unbounded = true;
  }
  policy[Key::kDevx].number = kDevxUnvetted;
  return policy;
}

bool Policy::Allows(const Need& need) const {
  const auto allows = [this](const Need& one) {
    const Value& value = (*this)[one.key];
    return value.unbounded || TypeOf(one.key).allows(value, one);
  };
  // An address of the port that `sources` withholds is another tenant's, and so not "self".
  if (need.self && need.address && !allows({.key = Key::kSources, .address = need.address})) {
    return allows({.key = need.key, .address = need.address, .job = need.job, .names = need.names});
  }
  return allows(need);
}

bool Policy::ListsAddressesOrNumbers() const {
  return std::ranges::any_of(kKeys, [this](const KeyRow& row) {
    return row.syntax.type >= Type::kPeers && row.syntax.type <= Type::kNumbers &&
           Restricts(row.key);
  });
}

bool Policy::RestrictsPaths() const {
  return std::ranges::any_of(
      kKeys, [this](const KeyRow& row) { return row.syntax.path_rule && Restricts(row.key); });
}

std::optional<uint64_t> Policy::Limit(verbs::Resource resource) const {
  const Value& limit = (*this)[LimitOf(resource)];
  return limit.unbounded ? std::nullopt : std::optional(limit.number);
}

bool Policy::AcceptsDriver(const std::string& version) const {
  return ListsDriver((*this)[Key::kAccept], version);
}

RequestRules Policy::ToRequestRules() const {
  const auto bits = [this](Key key) { return static_cast<uint32_t>((*this)[key].number); };
  return {.qp_types = bits(Key::kQpTypes),
          .remote_access = bits(Key::kRemoteAccess),
          .rdma_cm = bits(Key::kRdmaCm) != 0,
          .devx = static_cast<uint8_t>(bits(Key::kDevx)),
          .flow_steering = bits(Key::kFlowSteering) != 0,
          .dmabuf = bits(Key::kDmabuf) != 0};
}

}  // namespace rdmashim::policy
