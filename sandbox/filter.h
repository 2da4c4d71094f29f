// The seccomp filter: it traps device ioctls and RDMA netlink, and keeps the sealed window in
// place.
#pragma once

#include <linux/filter.h>

#include <vector>

#include "absl/status/statusor.h"
#include "nvidia/table.h"

namespace rdmashim::sandbox {

struct FilterOptions {
  // Landlock ignores an open with access mode 3, which yields an fd good for ioctl alone. From ABI
  // 5 it refuses the ioctl instead. Before that, the filter must refuse the open, and with it the
  // calls that keep their open flags in memory.
  bool refuse_ioctl_only_opens = false;

  // A ring makes sockets out of the filter's sight.
  bool refuse_io_uring = true;

  std::vector<dmabuf::RequestPattern> gpu_requests{};
};

absl::StatusOr<std::vector<sock_filter>> CompileFilter(const FilterOptions& options);

}  // namespace rdmashim::sandbox
