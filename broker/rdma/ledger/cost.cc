#include "broker/rdma/ledger/cost.h"

#include <unistd.h>

#include <algorithm>

#include "verbs/firmware.h"

namespace rdmashim::broker {
namespace {

using verbs::Resource;
using verbs::Role;

uint64_t UmemBytes(const verbs::Request& request) {
  // More than any host has, and little enough that sums cannot wrap.
  constexpr uint64_t kMost = uint64_t{1} << 46;
  const auto page = static_cast<uint64_t>(getpagesize());
  const uint64_t end = request.Number(Role::kStart).value_or(0) % page +
                       std::min(request.Number(Role::kLength).value_or(0), kMost);
  return (end + page - 1) / page * page;
}

std::optional<Region> RegionOf(const verbs::Request& request) {
  // Without a new range, no driver turns an on-demand or dma-buf region into a pinned one.
  const std::optional<uint64_t> length = request.Number(Role::kLength);
  if (!length) return std::nullopt;
  const bool on_demand = (request.Number(Role::kAccess).value_or(0) & verbs::kAccessOnDemand) != 0;
  const std::optional<uint64_t> start = request.Number(Role::kStart);
  const bool pinned = (start || request.Read(Role::kDmabufFd)) && !on_demand;
  const uint64_t iova = request.Number(Role::kIova).value_or(0);
  // After reg_mr the kernel's core sets the address. Elsewhere a driver may report another.
  const bool exact = request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_REG_MR));
  return pinned ? Region{{*length, start.value_or(iova)}, true}
                : Region{{*length, exact ? iova : Region::kAnyIova}};
}

}  // namespace

Cost Cost::Of(const verbs::Request& request, bool counts_devx) {
  if (verbs::IsDmabufProbe(request)) return {};
  if (request.command->creates == Resource::kPinnedBytes)
    return {.umem_bytes = counts_devx ? UmemBytes(request) : 0};
  if (const std::optional<verbs::Inbox> inbox = verbs::Inbox::Of(request)) {
    return {.object = counts_devx ? inbox->creates : Resource::kNone};
  }
  Cost cost = {.object = request.command->creates,
               .replaces = request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_REREG_MR))};
  if (cost.object != Resource::kMr && !cost.replaces) return cost;
  cost.region = RegionOf(request);
  const bool writable = (request.Number(Role::kAccess).value_or(0) & verbs::kAccessWritable) != 0;
  // A rereg_mr that gives no rights keeps those that the region has had.
  cost.read_only = cost.region && request.Number(Role::kAccess) && !writable;
  cost.widens = !cost.region && writable;
  return cost;
}

}  // namespace rdmashim::broker
