// The policy, compiled: flat, trivially copyable, and judged without allocating, so that the shim
// can refuse early with the very code that the broker enforces with.
#pragma once

#include <cstdint>
#include <type_traits>

#include "verbs/abi.h"

namespace rdmashim::policy {

struct Rules {
  uint32_t remote_access = verbs::kAccessAllRemote;
  bool raw_packet = false;
  bool flow_steering = false;
  bool devx = false;

  // Addresses that nothing may register: the sealed window.
  uint64_t reserved_begin = 0;
  uint64_t reserved_end = 0;

  // The access flags that `remote_access` rules out. A flush counts as a write, and a memory window
  // is bound on the data path, with any rights at all.
  [[nodiscard]] constexpr uint32_t ForbiddenAccess() const {
    const uint32_t withheld = verbs::kAccessAllRemote & ~remote_access;
    return withheld | (withheld != 0 ? verbs::kAccessMwBind : 0) |
           ((withheld & verbs::kAccessRemoteWrite) != 0 ? verbs::kAccessFlush : 0);
  }
};
static_assert(std::is_trivially_copyable_v<Rules>);

}  // namespace rdmashim::policy
