#include "broker/peers/local_qps.h"

#include <algorithm>

namespace rdmashim::broker {
namespace {

// The kernel says nothing when a PD or a context goes, so each cache is simply bounded.
constexpr size_t kMostIdsKept = 1 << 16;

}  // namespace

std::optional<uint32_t> LocalQps::IndexOf(const host::RdmaDevice& device) {
  const MutexLock lock(mutex_);
  if (!indexes_.contains(device.inode)) {
    for (const host::RdmaDevice& present : host::ListRdmaDevices()) {
      const auto index =
          present.inode == device.inode ? tenancy::Restrack().IndexOf(present) : std::nullopt;
      if (index) indexes_[device.inode] = *index;
    }
  }
  const auto found = indexes_.find(device.inode);
  return found == indexes_.end() ? std::nullopt : std::optional(found->second);
}

void LocalQps::NoteContexts(const host::RdmaDevice& device, pid_t thread) {
  const std::optional<uint32_t> index = IndexOf(device);
  if (!index) return;
  // A sandbox that never asks whose a QP is keeps no netlink socket.
  const std::vector<uint32_t> made = tenancy::Restrack().ContextsMadeBy(*index, thread);
  const MutexLock lock(mutex_);
  for (const uint32_t context : made) contexts_.emplace(*index, context);
  if (contexts_.size() > kMostIdsKept) contexts_.erase(contexts_.begin());
}

// The kernel queries the QP to answer, which sleeps in firmware. So each thread asks on a socket of
// its own, and the ranks' sleeps overlap.
void LocalQps::FindByPort(uint32_t device, uint32_t port, std::span<const uint32_t> numbers,
                          std::span<std::optional<tenancy::TrackedQp>> found) {
  constexpr size_t kMostIdle = 16;
  tenancy::Restrack socket;
  MutexLock lock(mutex_);
  if (!idle_sockets_.empty()) {
    socket = std::move(idle_sockets_.back());
    idle_sockets_.pop_back();
  }
  lock.unlock();
  socket.FindQps(device, port, numbers, found);
  lock.lock();
  if (idle_sockets_.size() < kMostIdle) idle_sockets_.push_back(std::move(socket));
}

std::optional<tenancy::TrackedQp> LocalQps::FindInList(Place qp) {
  // A program that makes all its QPs before it readies any must not cost a list for each.
  constexpr std::chrono::milliseconds kLongestKept(250);
  const Id id(qp.device, qp.number);
  if (!listed_.contains(id) || tenancy::Clock::now() - listed_at_ > kLongestKept) {
    listed_.clear();
    for (const tenancy::TrackedQp& one : restrack_.Qps(qp.device))
      listed_.emplace(Id(qp.device, one.number), one);
    listed_at_ = tenancy::Clock::now();
  }
  const auto listed = listed_.find(id);
  return listed == listed_.end() ? std::nullopt : std::optional(listed->second);
}

std::optional<tenancy::Creator> LocalQps::CreatorOf(uint32_t device, const tenancy::TrackedQp& qp) {
  if (qp.of_kernel) return tenancy::Creator();
  if (!qp.pd) return tenancy::CreatorOf(qp.creator);
  if (const auto known = pds_.find({device, *qp.pd}); known != pds_.end()) return known->second;
  const std::optional<uint32_t> context = restrack_.ContextOf(device, *qp.pd);
  std::optional<tenancy::Creator> creator =
      context && contexts_.contains({device, *context})
          ? own_
          : tenancy::CreatorOf(restrack_.CreatorOf(device, qp));
  if (pds_.size() == kMostIdsKept) pds_.clear();
  if (creator) pds_.emplace(Id(device, *qp.pd), *creator);
  return creator;
}

bool LocalQps::IsOwn(const std::optional<tenancy::Creator>& creator) const {
  return creator && creator->sandbox == own_.sandbox &&
         creator->identity.owner == own_.identity.owner;
}

bool LocalQps::IsOwn(Place qp, Search search) { return IsOwn(CreatorOf(qp, search)); }

absl::flat_hash_set<uint32_t> LocalQps::OwnAmong(uint32_t device, uint32_t port,
                                                 std::span<const uint32_t> numbers) {
  std::vector<std::optional<tenancy::TrackedQp>> found(numbers.size());
  FindByPort(device, port, numbers, found);
  absl::flat_hash_set<uint32_t> own(numbers.size());
  std::optional<uint32_t> own_pd;
  const MutexLock lock(mutex_);
  for (const std::optional<tenancy::TrackedQp>& qp : found) {
    if (!qp || !((own_pd && qp->pd == own_pd) || IsOwn(CreatorOf(device, *qp)))) continue;
    own.insert(qp->number);
    own_pd = qp->pd;
  }
  return own;
}

std::optional<tenancy::Creator> LocalQps::CreatorOf(Place qp, Search search) {
  std::optional<tenancy::TrackedQp> found;
  FindByPort(qp.device, qp.port, {&qp.number, 1}, {&found, 1});
  if (!found && has_firmware_qp_(qp.device, qp.number)) return own_;
  const MutexLock lock(mutex_);
  if (!found && search == Search::kAllQps) found = FindInList(qp);
  return found ? CreatorOf(qp.device, *found) : std::nullopt;
}

}  // namespace rdmashim::broker
