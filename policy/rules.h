// The rules that need only a request's bytes. They are flat and judged without allocating, so that
// the shim can refuse early with the very code that the broker enforces with. And a verdict from
// them is right for whichever device the fd turns out to be.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "policy/need.h"
#include "policy/words.h"
#include "verbs/request.h"

namespace rdmashim::policy {

// Under rdma.set.gid a port's GID is at each index below this, which are those that guides name.
inline constexpr unsigned kSetGidIndexes = 4;

// The broker copies this into the mailbox, so a change to it needs a new protocol::kVersion.
struct RequestRules {
  uint32_t qp_types = *RowOf(Key::kQpTypes).default_value;
  uint32_t remote_access = *RowOf(Key::kRemoteAccess).default_value;
  bool rdma_cm = RowOf(Key::kRdmaCm).default_value != 0U;
  uint8_t devx = *RowOf(Key::kDevx).default_value;
  bool flow_steering = RowOf(Key::kFlowSteering).default_value != 0U;
  bool dmabuf = RowOf(Key::kDmabuf).default_value != 0U;

  // Addresses that nothing may register: the sealed window.
  uint64_t reserved_begin = 0;
  uint64_t reserved_end = 0;

  // False for any need that these rules do not govern.
  [[nodiscard]] bool Allows(const Need& need) const;

  // The access flags that `remote_access` rules out.
  [[nodiscard]] uint32_t ForbiddenAccess() const;
};
static_assert(std::is_trivially_copyable_v<RequestRules>);

// The bits of kRemoteRights that these access flags give.
uint32_t RightsOf(uint64_t access);

// The bit of kQpTypeWords for an enum ib_uverbs_qp_type.
uint32_t TypeOfQp(uint64_t type);

// What a request's bytes ask for, as sets.
struct RequestedFeatures {
  RequestedFeatures(const RequestRules& rules, const verbs::Request& request);

  template <typename Visitor>
  void ForEachNeed(Visitor visit) const {
    if (reserved) visit(Need{.key = Key::kWindow});
    if (dmabuf) visit(Need{.key = Key::kDmabuf, .probe = probe});
    for (const Word& type : kQpTypeWords) {
      if ((qp_types & type.value) != 0) visit(Need{.key = Key::kQpTypes, .value = type.value});
    }
    for (const Word& right : kRemoteRights) {
      if ((rights & right.value) == 0) continue;
      visit(Need{.key = Key::kRemoteAccess, .value = right.value, .error = error});
    }
    if (devx != 0) visit(Need{.key = Key::kDevx, .value = devx, .probe = probe});
    if (flow_steering) visit(Need{.key = Key::kFlowSteering});
  }

  uint32_t qp_types = 0;
  uint32_t rights = 0;
  uint32_t devx = 0;  // a level
  bool flow_steering = false;
  bool dmabuf = false;
  bool reserved = false;
  bool probe = false;
  int error = 0;
};

// The first of the request's needs that the rules do not allow.
std::optional<Need> FirstRefused(const RequestRules& rules, const verbs::Request& request);

}  // namespace rdmashim::policy
