// What a request may add to the sandbox's use.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "broker/rdma/ledger/regions.h"
#include "verbs/request.h"

namespace rdmashim::broker {

struct Cost {
  // What DEVX makes costs nothing unless `counts_devx`.
  static Cost Of(const verbs::Request& request, bool counts_devx);

  verbs::Resource object = verbs::Resource::kNone;
  std::optional<Region> region{};
  bool replaces = false;    // it remakes an existing region, which is off the lists meanwhile
  uint64_t umem_bytes = 0;  // the pages of a DEVX UMEM

  pid_t process = 0;  // whose addresses `region` has

  bool is_end_told = true;  // otherwise it may be long over, as only its thread's next call ends it

  // What a command in the caller makes while nothing counts that. A later policy may.
  verbs::Resource uncounted = verbs::Resource::kNone;

  bool read_only = false;  // it may pin pages without checking that they are writable
  bool widens = false;     // it lets the NIC write to a region's pages, and does not pin them anew
};

}  // namespace rdmashim::broker
