// The ledger's part for deregistrations. Those run in the caller, on whichever fd, so the evidence
// is that a region which was there before has gone afterwards. Both queries are made with the mutex
// held, so that no recount and no second release can refund the same region.
#include <algorithm>
#include <thread>

#include "broker/rdma/ledger/ledger.h"

namespace rdmashim::broker {
namespace {

// A twin is a new region with the same process and extent as a released one. It could take that
// one's handle and key, and so pass for it.
bool MakesTwin(const Cost& cost, pid_t process, const Extent& extent) {
  return cost.region && cost.process == process && extent == *cost.region;
}

}  // namespace

void Ledger::NoteOverlap(Release& release, const Cost& cost) {
  release.may_be_remade |= cost.replaces;
  release.may_be_replaced |= cost.replaces || cost.object == verbs::Resource::kMr ||
                             cost.uncounted == verbs::Resource::kMr;
}

bool Ledger::ExpectRelease(Uverbs file, uint32_t handle, pid_t process, Notification call) {
  using enum verbs::Resource;
  if (!Counts(kMr) && !Counts(kPinnedBytes)) return false;
  const MutexLock lock(mutex_);
  Release release = {call, process, contexts_.FileOf(file), handle, {}, Counts(kMr)};
  const auto measure = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    SettleReleases([&](const Release& other) {
      return other.handle == handle && other.file.channel == release.file.channel;
    });
    return release.file.held && file.QueryRegion(handle, release.region) == 0;
  };
  const auto has_no_twin = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(in_flight_, [&](const PendingCharge& charge) {
      // A twin that is not awaited only delays the refund until a recount.
      return charge.cost.is_end_told && MakesTwin(charge.cost, process, release.region.extent);
    });
  };
  bool found = measure();
  if (found && !has_no_twin()) {
    AwaitCommands(has_no_twin);
    found = measure();
  }
  if (!found) {
    SetStale();
    return false;
  }
  for (const PendingCharge& charge : in_flight_) NoteOverlap(release, charge.cost);
  const auto extent = Counts(kPinnedBytes) ? std::optional(release.region.extent) : std::nullopt;
  destroys_.push_back({kMr, ++last_destroy_, extent, std::move(release)});
  return true;
}

void Ledger::AwaitReleaseOfTwin(const Cost& cost) {
  const auto is_twin = [&](const Destroy& destroy) {
    return destroy.release &&
           MakesTwin(cost, destroy.release->process, destroy.release->region.extent);
  };
  AwaitCommands([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ranges::none_of(destroys_, is_twin);
  });
}

bool Ledger::HasGone(const Release& release) const {
  // A query would make a rereg_mr of whatever has that handle fail.
  if (std::ranges::any_of(in_flight_, [](const PendingCharge& one) { return one.cost.replaces; }))
    return false;
  QueriedRegion now;
  const Result result = release.file.QueryRegion(release.handle, now);
  // EINVAL: the handle means another kind of object.
  return result == -ENOENT || result == -EINVAL ||
         (result == 0 && !release.may_be_remade && now != release.region);
}

void Ledger::SettleReleases(absl::FunctionRef<bool(const Release&)> is_due) {
  destroys_.remove_if([&](const Destroy& destroy) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!destroy.release || !is_due(*destroy.release)) return false;
    if (HasGone(*destroy.release)) {
      if (destroy.release->refunds_object) Deduct(verbs::Resource::kMr, 1, {});
      if (destroy.extent) Deduct(verbs::Resource::kPinnedBytes, 0, {&*destroy.extent, 1});
    } else {
      SetStale();
    }
    command_ended_.NotifyAll();
    return true;
  });
}

// The kernel says EBUSY of a region that is being deregistered, and that may sleep for long.
Result Ledger::MeasureRegion(const ContextFile& file, uint32_t handle, Extent& extent) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (true) {
    QueriedRegion region;
    ++region_queries_begun_;
    const Result result = file.QueryRegion(handle, region);
    ++region_queries_ended_;
    extent = region.extent;
    if (result != -EBUSY || std::chrono::steady_clock::now() > deadline) return result;
    MutexLock lock(mutex_);
    for (const Destroy& destroy : destroys_) {
      const std::optional<Release>& release = destroy.release;
      if (!release || release->handle != handle || release->file.channel != file.channel ||
          release->may_be_replaced)
        continue;
      extent = release->region.extent;
      return 0;
    }
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

}  // namespace rdmashim::broker
