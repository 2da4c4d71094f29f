// The ledger's part for DEVX. What it counts is kept with each context, and goes with that.
#include <algorithm>

#include "broker/ledger/ledger.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {

uint64_t Ledger::DevxLevel(verbs::Resource resource) const {
  return contexts_.DevxUsed(resource) +
         (resource == verbs::Resource::kPinnedBytes ? unsettled_bytes_.load() : 0);
}

void Ledger::AddDevxObject(Uverbs file, uint32_t handle, verbs::Resource resource,
                           Notification call) {
  const std::lock_guard lock(mutex_);
  if (DevxObjects* objects = contexts_.DevxOf(file)) objects->Add(handle, resource);
  // The charge moves there, as no recount would find the object.
  const size_t charged = std::erase_if(in_flight_, [&](const PendingCharge& charge) {
    return charge.call.thread == call.thread && charge.call.id == call.id;
  });
  objects_[Index(resource)] -= std::min<uint64_t>(objects_[Index(resource)], charged);
}

void Ledger::RemoveDevxObject(Uverbs file, uint32_t handle) {
  const std::lock_guard lock(mutex_);
  if (DevxObjects* objects = contexts_.DevxOf(file)) objects->Remove(handle, false);
}

Result Ledger::RefundUmem(Uverbs file, uint32_t handle, absl::FunctionRef<Result()> destroy) {
  std::unique_lock lock(mutex_);
  ++umem_destroys_;
  lock.unlock();
  const Result result = destroy();
  lock.lock();
  DevxObjects* const objects = result == 0 ? contexts_.DevxOf(file) : nullptr;
  if (objects != nullptr) objects->Remove(handle, true);
  --umem_destroys_;
  FindUmems();
  return result;
}

void Ledger::SettleUmems() {
  if (unsettled_bytes_ == 0) return;
  const std::lock_guard lock(mutex_);
  FindUmems();
}

// Nothing says which command made which handle. So each new one is charged as the largest of them,
// which is exact unless threads register at the same moment.
void Ledger::FindUmems() {
  // During a destroy, a handle that is known could already mean a larger UMEM.
  if (unsettled_bytes_ == 0 || umem_destroys_ != 0) return;
  ForgetGoneThreads();
  contexts_.Reap();
  const std::optional<std::vector<ContextFile>> files = contexts_.Files();
  if (!files) return;
  std::vector<std::pair<DevxObjects*, std::vector<uint32_t>>> lists;
  for (const Uverbs& file : *files) {
    if (file.driver != RDMA_DRIVER_MLX5) continue;
    std::optional<std::vector<uint32_t>> handles = file.List(verbs::vendor::kMlx5DevxUmem);
    if (!handles) return;
    lists.emplace_back(contexts_.DevxOf(file), *std::move(handles));
  }
  for (const auto& [objects, handles] : lists) {
    for (const uint32_t handle : handles)
      objects->Add(handle, verbs::Resource::kPinnedBytes, largest_unsettled_);
  }
  unsettled_bytes_ = largest_unsettled_ = 0;
  for (const PendingCharge& charge : in_flight_) {
    unsettled_bytes_ += charge.cost.umem_bytes;
    largest_unsettled_ = std::max(largest_unsettled_, charge.cost.umem_bytes);
  }
}

}  // namespace rdmashim::broker
