#include "policy/policy.h"

#include "policy/types.h"

namespace rdmashim::policy {

Policy::Policy() {
  for (const KeyRow& row : kKeys) {
    (*this)[row.key] = {.unbounded = !row.default_value, .number = row.default_value.value_or(0)};
  }
}

bool Policy::Allows(const Need& need) const {
  const auto allows = [&](const Value& value) {
    return value.unbounded || TypeOf(need.key).allows(value, need);
  };
  return allows((*this)[need.key]) && (!ceiling || allows((*ceiling)[need.key]));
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
          .devx = bits(Key::kDevx) != 0,
          .flow_steering = bits(Key::kFlowSteering) != 0,
          .dmabuf = bits(Key::kDmabuf) != 0};
}

}  // namespace rdmashim::policy
