// The ledger's part for DEVX. What it counts is kept with each context, and goes with that.
#include <algorithm>

#include "broker/rdma/ledger/ledger.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {

uint64_t Ledger::DevxLevel(verbs::Resource resource) const {
  return contexts_.DevxUsed(resource) +
         (resource == verbs::Resource::kPinnedBytes ? umems_.bytes() : 0);
}

void Ledger::AddDevxObject(Uverbs file, uint32_t handle, verbs::Resource resource,
                           Notification call) {
  const MutexLock lock(mutex_);
  if (DevxObjects* objects = contexts_.DevxOf(file)) objects->Add(handle, resource);
  // Move the charge to the context's DevxObjects, as no recount would find the object.
  const size_t charged =
      std::erase_if(in_flight_, [&](const PendingCharge& charge) { return charge.call == call; });
  objects_[Index(resource)] -= std::min<uint64_t>(objects_[Index(resource)], charged);
}

void Ledger::RemoveDevxObject(Uverbs file, uint32_t handle) {
  const MutexLock lock(mutex_);
  if (DevxObjects* objects = contexts_.DevxOf(file)) objects->Remove(handle, false);
}

Result Ledger::RefundUmem(Uverbs file, uint32_t handle, absl::FunctionRef<Result()> destroy) {
  MutexLock lock(mutex_);
  ++umem_destroys_;
  lock.unlock();
  const Result result = destroy();
  lock.lock();
  DevxObjects* const objects = result == 0 ? contexts_.DevxOf(file) : nullptr;
  if (objects != nullptr && !objects->HasUmem(handle)) umems_.Take(objects->was_out_of_reach);
  if (objects != nullptr) objects->Remove(handle, true);
  --umem_destroys_;
  FindUmems();
  return result;
}

void Ledger::SettleUmems() {
  if (!has_unsettled_umems_) return;
  const MutexLock lock(mutex_);
  FindUmems();
}

void Ledger::FindUmems() {
  // During a destroy, a handle that is known could already mean a larger UMEM.
  if (!has_unsettled_umems_ || umem_destroys_ != 0) return;
  ForgetGoneThreads();
  contexts_.Reap();
  const std::optional<std::vector<ContextFile>> all = contexts_.Files();
  for (const Uverbs& file : all ? *all : contexts_.ReachableFiles()) {
    if (file.driver != RDMA_DRIVER_MLX5) continue;
    const std::optional<std::vector<uint32_t>> handles = file.List(verbs::vendor::kMlx5DevxUmem);
    if (!handles) return;
    DevxObjects& objects = *contexts_.DevxOf(file);
    for (const uint32_t handle : *handles) {
      if (objects.HasUmem(handle)) continue;
      objects.Add(handle, verbs::Resource::kPinnedBytes, umems_.Take(objects.was_out_of_reach));
    }
    objects.was_out_of_reach = false;
  }
  const auto is_umem = [](const PendingCharge& charge) { return charge.cost.umem_bytes != 0; };
  if (all) {
    umems_ = {};
    for (const PendingCharge& charge : in_flight_) {
      if (is_umem(charge)) umems_.Add(charge.cost.umem_bytes);
    }
  } else if (std::ranges::none_of(in_flight_, is_umem)) {
    umems_.SetAside();
    contexts_.NoteOutOfReach();
  }
  has_unsettled_umems_ = umems_.bytes() != 0;
}

}  // namespace rdmashim::broker
